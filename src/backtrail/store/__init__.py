"""Keeps masked runs, sealed values and audit entries. All SQL lives here."""
