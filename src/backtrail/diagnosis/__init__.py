"""Finds where a run went wrong: compares two runs, and ranks suspect spans."""
