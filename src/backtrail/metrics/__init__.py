"""Computes signals, findings and alerts from rollups."""
