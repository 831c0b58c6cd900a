"""Finds which change since the last good run made a run wrong, by putting each one back in a replay."""
