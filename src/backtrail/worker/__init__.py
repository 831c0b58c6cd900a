"""Masks, prices, seals and stores an agent's spans, in a child process or on threads of the agent's own."""
