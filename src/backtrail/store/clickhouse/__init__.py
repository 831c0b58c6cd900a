"""The store that several servers share. It takes no locks: `facts.py` and `settling.py` say how."""
