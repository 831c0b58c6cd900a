"""What runs inside the agent's process."""
