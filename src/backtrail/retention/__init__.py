"""Deletes data when it expires, and erases a person on request."""
