"""Converts other programs' traces and transcripts to raw spans."""
