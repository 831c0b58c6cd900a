"""Finds personal data and credentials in a view of a snapshot. Knows nothing of keys or runs."""
