"""Waits for rows that a read may lack, because another replica served it or a proxy dropped their insert."""

import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from backtrail.errors import StoreUnavailable
from backtrail.store.batching import slices
from backtrail.store.clickhouse.database import ClickHouseDatabase

T = TypeVar("T")
_WAIT_S, _FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 0.005, 0.25


def read_until(database: ClickHouseDatabase, read: Callable[[], T], is_whole: Callable[[T], bool]) -> T:
    """Read again until the result is whole, for a few seconds at most. Return the last result."""
    deadline, pause = time.monotonic() + _WAIT_S, _FIRST_PAUSE_S
    while not is_whole(found := read()) and not database.address.embedded and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_S)
    return found


def read_own(database: ClickHouseDatabase, read: Callable[[], T], is_whole: Callable[[T], bool]) -> T:
    """Return a result that holds the rows which the caller has just inserted, or raise."""
    found = read_until(database, read, is_whole)
    if not (database.address.embedded or is_whole(found)):
        raise StoreUnavailable(
            f"{database.address.shown} accepted rows that cannot be read back after {_WAIT_S:g} seconds, so "
            "they do not count as stored. Check for a lagging replica, or a proxy that drops requests."
        )
    return found


def confirm(database: ClickHouseDatabase, table: str, column: str, names: Iterable[tuple[str, str]]) -> None:
    """Read back the rows just inserted, each named by its run and its value of `column`."""
    sql = f"SELECT run, {column} FROM {table} WHERE run IN :runs AND {column} IN :keys"

    def confirm_slice(some: list[tuple[str, str]]) -> None:
        values = {"runs": [run for run, _ in some], "keys": [key for _, key in some]}
        read_own(database, lambda: set(map(tuple, database.rows(sql, **values))), set(some).issubset)

    for some in () if database.address.embedded else slices(names):
        confirm_slice(some)
