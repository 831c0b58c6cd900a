"""Defines the records of a run, and the pure functions that derive its tree, summary and counters."""
