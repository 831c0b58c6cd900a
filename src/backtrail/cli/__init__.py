"""Defines the commands. Each parses its options, calls an operation and prints the result."""
