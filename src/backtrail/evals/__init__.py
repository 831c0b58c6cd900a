"""Runs kept as test cases."""
