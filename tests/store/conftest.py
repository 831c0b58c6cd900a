"""Every test that takes `store` runs on every backend."""

import os

import pytest

from backtrail.settings import Retention
from tests.store import clickhouse_backend, sqlite_backend

BACKENDS = {"sqlite": sqlite_backend.fresh, "chdb": clickhouse_backend.fresh}
# Read now: tests run with no BACKTRAIL_ variables.
if SERVER := os.environ.get("BACKTRAIL_TEST_CLICKHOUSE_URL"):
    BACKENDS["server"] = lambda folder: clickhouse_backend.fresh(folder, SERVER)


@pytest.fixture(params=BACKENDS)
def open_store(request, tmp_path):
    """Opens the same empty store as often as it is called."""
    with BACKENDS[request.param](tmp_path) as opener:
        opened = []

        def open_one(retention=None):
            opened.append(opener(retention or Retention()))
            return opened[-1]

        yield open_one
        for store in opened:
            store.close()


@pytest.fixture
def store(open_store):
    return open_store()
