from contextlib import contextmanager

from backtrail.store.sqlite.store import SQLiteStore


@contextmanager
def fresh(folder):
    yield lambda retention: SQLiteStore(folder / "data", retention)
