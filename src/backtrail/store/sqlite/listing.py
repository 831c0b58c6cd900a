"""Finding runs."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from backtrail.store.codec import pack, unpack_summary, unpack_tally
from backtrail.store.interface import Grain, RunQuery, StoredRun
from backtrail.store.periods import GRAINS, ceiling
from backtrail.store.sqlite.database import Connection
from backtrail.store.sqlite.filters import run_filter, scope_filter
from backtrail.store.sqlite.rollups import HOUR_US
from backtrail.store.sqlite.search import search_filter
from backtrail.trace.times import from_us, to_us

_SELECT = "SELECT summary, at, stored_at, pinned, detail, vault, tally FROM runs"


def find_run(connection: Connection, run: str) -> StoredRun | None:
    rows = connection.execute(f"{_SELECT} WHERE id = ? AND at IS NOT NULL", (run,)).fetchall()
    return _run(rows[0]) if rows else None


def list_runs(connection: Connection, query: RunQuery) -> list[StoredRun]:
    where, values = run_filter(query)
    source = _index_for(query)
    if query.words is not None or query.mentions:
        matching, match_values = search_filter(connection, query)
        where, values = f"{where} AND {matching}", values | match_values
        source = "NOT INDEXED" if matching.startswith("seq") else source
    way = "ASC" if query.after and not query.before else "DESC"
    order = f"ORDER BY at {way}, id {way}"
    if query.counted:
        hour = "at >= :hour AND at < :hour + :length AND instr(tally, :key)"
        sql = f"{_SELECT} {source} WHERE {hour} AND {where} {order}"
        rows = list(islice(_counting(connection, query, way, sql, values), query.limit or None))
    else:
        sql = f"{_SELECT} {source} WHERE {where} {order} LIMIT :limit"
        rows = connection.execute(sql, values | {"limit": query.limit or -1}).fetchall()
    return [_run(row) for row in (rows[::-1] if way == "ASC" else rows)]


def _index_for(query: RunQuery) -> str:
    """Left alone, SQLite would often take the index on agents, which narrows least."""
    narrowest = (
        (query.id_prefix, "sqlite_autoindex_runs_1"),
        (query.replay_of, "runs_replayed"),
        (query.session, "runs_by_session"),
        (query.stop not in (None, "answered"), "runs_by_stop"),
        (query.failed, "runs_failed"),
        (query.version, "runs_by_version"),
        (query.agent, "runs_by_agent"),
        (query.env, "runs_by_env"),
    )
    return "INDEXED BY " + next((index for given, index in narrowest if given), "runs_by_time")


def _counting(
    connection: Connection, query: RunQuery, way: str, sql: str, values: dict[str, Any]
) -> Iterator[tuple[Any, ...]]:
    """Looks only into the months, days and hours whose rollups have the key."""
    within, _ = scope_filter(query)
    values = {"since": -(2**62), "until": 2**62} | values | {"key": pack(query.counted), "length": HOUR_US}

    def periods(grain: Grain, since: int, until: int) -> Iterator[int]:
        for (start,) in connection.execute(
            "SELECT DISTINCT start FROM rollups WHERE grain = :grain AND start >= :first AND start < :last "
            f"AND {within} AND instr(tally, :key) ORDER BY start {way}",
            values | {"grain": grain, "first": since, "last": until},
        ):
            end = to_us(ceiling(from_us(start + 1), grain))
            if end > values["since"] and start < values["until"]:
                yield from (
                    [start] if grain == "hour" else periods(GRAINS[GRAINS.index(grain) - 1], start, end)
                )

    for hour in periods("month", -(2**62), 2**62):
        rows = connection.execute(sql, values | {"hour": hour})
        yield from (row for row in rows if query.counted in unpack_tally(row[-1]))


def _run(row: tuple[Any, ...]) -> StoredRun:
    summary, at, stored_at, pinned, detail, vault, _ = row
    return StoredRun(
        unpack_summary(summary), from_us(at), from_us(stored_at), bool(pinned), detail, bool(vault)
    )
