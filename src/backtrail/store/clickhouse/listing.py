"""Finding runs. FINAL over a whole table is slow, so candidates are read in order, and then confirmed."""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from backtrail.store.clickhouse.chunks import Search
from backtrail.store.clickhouse.database import SLICE, Database
from backtrail.store.clickhouse.rows import RUN_COLUMNS, as_run, placed
from backtrail.store.interface import Run, RunQuery, read_cursor
from backtrail.trace.times import to_us

_CONDITIONS = {
    **{name: f"{name} = :{name}" for name in ("agent", "env", "version", "session", "stop", "replay_of")},
    "failed": "failed = :failed",
    "since": "at >= :since",
    "until": "at < :until",
    "counted": "mapContains(tally, :counted)",
    "id_prefix": placed("startsWith(run, :id_prefix)"),
}
_FEWEST_CANDIDATES = 16


def find_run(database: Database, run: str) -> Run | None:
    rows = database.rows(
        f"SELECT {RUN_COLUMNS} FROM runs FINAL WHERE {placed('run = :run')} AND state = 'run' "
        "ORDER BY revision DESC LIMIT 1",
        run=run,
    )
    return as_run(*rows[0]) if rows else None


def list_runs(database: Database, query: RunQuery) -> list[Run]:
    upwards = bool(query.after and not query.before)
    runs = list(islice(_walk(database, query, upwards), query.limit or None))
    return runs[::-1] if upwards else runs


def _walk(database: Database, query: RunQuery, upwards: bool) -> Iterator[Run]:
    where, values = _filter(query)
    search = Search(database, query) if query.words is not None or query.mentions else None
    narrowed = where
    if search and (narrowing := search.narrowing()):
        narrowed, values = f"{where} AND {placed(narrowing[0])}", values | narrowing[1]
    way, sign = ("ASC", ">") if upwards else ("DESC", "<")
    order = f"ORDER BY at {way}, run {way}"
    size, onwards = min(max(query.limit or SLICE, _FEWEST_CANDIDATES), SLICE), "1"
    while found := database.rows(
        f"SELECT at, run FROM runs WHERE {narrowed} AND {onwards} {order} LIMIT {size}", **values
    ):
        ids = {run for _, run in found}
        if ids := search.matching(ids) if search else ids:
            rows = database.rows(
                f"SELECT {RUN_COLUMNS} FROM runs FINAL "
                f"WHERE (at, run) IN arrayZip(:times, :ids) AND {where} {order}",
                times=[at for at, run in found if run in ids],
                ids=[run for _, run in found if run in ids],
                **values,
            )
            yield from (as_run(*row) for row in rows)
        if len(found) < size:
            return
        values["last"], values["last_id"] = found[-1]
        size, onwards = min(4 * size, SLICE), _beyond("last", sign)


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
