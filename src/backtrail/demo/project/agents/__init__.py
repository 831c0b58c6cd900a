"""The demo's two agents, and the made-up world in which they work."""
