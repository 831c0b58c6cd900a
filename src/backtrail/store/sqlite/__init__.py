"""Stores runs in SQLite files, with no service to run."""
