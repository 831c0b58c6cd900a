"""Runs a recorded run again, without its side effects."""
