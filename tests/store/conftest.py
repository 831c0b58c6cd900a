"""Every test that takes `store` runs on every backend."""

from importlib import import_module

import pytest

from backtrail.settings import Retention

BACKENDS = {"sqlite": "tests.store.sqlite_backend"}


@pytest.fixture(params=BACKENDS)
def open_store(request, tmp_path):
    """Opens the same empty store as often as it is called."""
    with import_module(BACKENDS[request.param]).fresh(tmp_path) as opener:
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
