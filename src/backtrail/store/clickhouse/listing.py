"""Finding runs. FINAL over a whole table is slow, so candidates are read in order, and then confirmed."""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from backtrail.store.batching import SLICE
from backtrail.store.clickhouse.chunks import Search
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.rows import RUN_COLUMNS, as_columns, as_run, by_run_id
from backtrail.store.interface import RunQuery, StoredRun, read_cursor
from backtrail.trace.times import to_us

_CONDITIONS = {
    **{name: f"{name} = :{name}" for name in ("agent", "env", "version", "session", "stop", "replay_of")},
    "failed": "failed = :failed",
    "since": "at >= :since",
    "until": "at < :until",
    "counted": "mapContains(tally, :counted)",
    "id_prefix": by_run_id("startsWith(run, :id_prefix)"),
}
_FEWEST_CANDIDATES = 16
_SELECT = f"SELECT at, run, revision, {RUN_COLUMNS} FROM runs"


def find_run(database: ClickHouseDatabase, run: str) -> StoredRun | None:
    rows = database.rows(
        f"SELECT {RUN_COLUMNS} FROM runs FINAL WHERE {by_run_id('run = :run')} AND state = 'run' "
        "ORDER BY revision DESC LIMIT 1",
        run=run,
    )
    return as_run(*rows[0]) if rows else None


def list_runs(database: ClickHouseDatabase, query: RunQuery) -> list[StoredRun]:
    upwards = bool(query.after and not query.before)
    runs = list(islice(_walk(database, query, upwards), query.limit or None))
    return runs[::-1] if upwards else runs


def _walk(database: ClickHouseDatabase, query: RunQuery, upwards: bool) -> Iterator[StoredRun]:
    where, values = _filter(query)
    search = Search(database, query) if query.words is not None or query.mentions else None
    narrowed = where
    if search and (narrowing := search.narrowing()):
        narrowed, values = f"{where} AND {by_run_id(narrowing[0])}", values | narrowing[1]
    way, sign = ("ASC", ">") if upwards else ("DESC", "<")
    size, onwards = min(max(query.limit or SLICE, _FEWEST_CANDIDATES), SLICE), "1"
    while found := database.rows(
        f"{_SELECT} WHERE {narrowed} AND {onwards} ORDER BY at {way}, run {way} LIMIT {size} "
        "SETTINGS max_block_size = 2048",  # or each part is read far past the page
        **values,
    ):
        matching = search.matching({row[1] for row in found}) if search else None
        rows = _current(
            database, [row for row in found if matching is None or row[1] in matching], where, values
        )
        yield from (as_run(*row[3:]) for row in sorted(rows, reverse=not upwards))
        if len(found) < size:
            return
        values["last"], values["last_id"] = found[-1][:2]
        size, onwards = min(4 * size, SLICE), _beyond("last", sign)


def _current(
    database: ClickHouseDatabase, candidates: list[Any], where: str, values: dict[str, Any]
) -> list[Any]:
    """A candidate that has been replaced gives way to its successor, if that meets the conditions too."""
    if not candidates:
        return []
    by_place = {row[:2]: row for row in sorted(candidates, key=lambda row: row[2])}
    sql = "SELECT at, run, max(revision) FROM runs WHERE at IN :times AND run IN :ids GROUP BY at, run"
    newest = {row[:2]: row[2] for row in database.rows(sql, **as_columns(by_place))}
    replaced = {place for place, row in by_place.items() if newest.get(place) != row[2]}
    rows = [row for place, row in by_place.items() if place not in replaced]
    if replaced:
        sql = f"{_SELECT} FINAL WHERE (at, run) IN arrayZip(:times, :ids) AND {where}"
        rows += database.rows(sql, **as_columns(replaced), **values)
    return rows


def _filter(query: RunQuery) -> tuple[str, dict[str, Any]]:
    given = {name: value for name in _CONDITIONS if (value := getattr(query, name)) is not None}
    values = {name: to_us(value) if isinstance(value, datetime) else value for name, value in given.items()}
    conditions = ["state = 'run'", *(_CONDITIONS[name] for name in given)]
    if query.failed is not None:
        values["failed"] = int(query.failed)
    if query.with_detail or query.words is not None or query.mentions:
        conditions.append("detail = 'kept'")
    if not (query.replays or query.replay_of):
        conditions.append("replay_of IS NULL")
    for name, cursor, sign in (("before", query.before, "<"), ("after", query.after, ">")):
        if cursor:
            at, values[f"{name}_id"] = read_cursor(cursor)
            values[name] = to_us(at)
            conditions.append(_beyond(name, sign))
    return " AND ".join(conditions), values


def _beyond(place: str, sign: str) -> str:
    return f"at {sign}= :{place} AND (at {sign} :{place} OR run {sign} :{place}_id)"
