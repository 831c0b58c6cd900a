"""Finds personal data and credentials in the normalised text of a snapshot."""
