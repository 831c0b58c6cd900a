"""Stores runs in ClickHouse, which servers share without locks: `events.py` and `reconcile.py` say how."""
