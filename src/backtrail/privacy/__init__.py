"""Detectors, pseudonyms, keys and sealing."""
