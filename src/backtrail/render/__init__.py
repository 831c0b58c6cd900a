"""Formats runs and numbers for the terminal and the pages."""
