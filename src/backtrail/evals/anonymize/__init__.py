"""Replaces personal values with stand-ins: made-up values of the same shape."""
