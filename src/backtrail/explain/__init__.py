"""Asks the user's own model where a run went wrong, and checks what it says against the recording."""
