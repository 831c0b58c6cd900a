"""Signals, findings, comparisons and suspects."""
