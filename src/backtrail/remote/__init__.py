"""Sends an agent's data to a server, through a queue on disk."""
