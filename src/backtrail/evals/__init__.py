"""Turns runs into test cases, and runs those."""
