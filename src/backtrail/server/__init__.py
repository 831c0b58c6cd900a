"""Serves the OTLP receiver, the JSON API and the pages."""
