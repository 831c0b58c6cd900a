"""Read-only tools for a coding assistant."""
