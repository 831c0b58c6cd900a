"""Stores encrypted vault entries, and follows the entries that they build on."""

from collections.abc import Iterable

from backtrail.store.batching import slices
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.interface import Sealed
from backtrail.trace.times import now, to_us

EntryName = tuple[str, str]  # run and id
_COLUMNS = Sealed.__struct_fields__


def add_entries(database: ClickHouseDatabase, entries: Iterable[Sealed], time: int | None = None) -> None:
    time = time or to_us(now())
    rows = [(entry.run, entry.id, entry.blob, entry.base_run, entry.base_id, time) for entry in entries]
    database.insert("vault", (*_COLUMNS, "time"), rows)


def own_entries(database: ClickHouseDatabase, runs: Iterable[str]) -> dict[EntryName, Sealed]:
    sql = f"SELECT {', '.join(_COLUMNS)} FROM vault WHERE run IN :ids ORDER BY time, id"
    return {(row[0], row[1]): Sealed(*row) for row in database.rows_among(sql, runs)}


def read_entries(database: ClickHouseDatabase, run: str) -> list[Sealed]:
    """Return a run's own entries and all that they build on."""
    entries = own_entries(database, [run])
    bases = {
        (entry.base_run, entry.base_id) for entry in entries.values() if entry.base_run and entry.base_id
    }
    borrowed = with_bases(database, bases - entries.keys())
    sql = f"SELECT {', '.join(_COLUMNS)} FROM vault WHERE run IN :runs AND id IN :ids ORDER BY time"
    for some in slices(borrowed):
        rows = database.rows(sql, runs=[name[0] for name in some], ids=[name[1] for name in some])
        entries |= {(row[0], row[1]): Sealed(*row) for row in rows if (row[0], row[1]) in borrowed}
    return list(entries.values())


def with_bases(database: ClickHouseDatabase, names: set[EntryName]) -> set[EntryName]:
    """Return these entries and all that they build on. Each run is read once, however long its history."""
    base_of: dict[EntryName, EntryName] = {}
    found: set[EntryName] = set()
    read: set[str] = set()
    while names:
        found |= names
        unread = {run for run, _ in names} - read
        sql = "SELECT run, id, base_run, base_id FROM vault WHERE run IN :ids AND base_id IS NOT NULL"
        base_of |= {(row[0], row[1]): (row[2], row[3]) for row in database.rows_among(sql, unread)}
        read |= unread
        names = {base_of[name] for name in names if name in base_of} - found
    return found
