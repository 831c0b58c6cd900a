from contextlib import ExitStack, closing

import pytest

from backtrail.settings import Retention
from backtrail.store.clickhouse.store import ClickHouseStore
from tests.store.clickhouse.front import Front
from tests.store.clickhouse_backend import fresh_url


@pytest.fixture
def url():
    with fresh_url() as made:
        yield made


@pytest.fixture
def connect(url):
    """Each store that it gives stands for another server on the same database."""
    with ExitStack() as opened:
        yield lambda address=url: opened.enter_context(closing(ClickHouseStore(address, Retention())))


@pytest.fixture
def store(connect):
    return connect()


@pytest.fixture
def front():
    with Front() as serving:
        yield serving


@pytest.fixture
def http_url(front, url):
    """The same database as `url`."""
    return f"{front.url()}/{url.rpartition('=')[2]}"
