"""Finds, lists and groups runs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from backtrail.store.batching import SLICE
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.filters import QuerySql
from backtrail.store.clickhouse.rows import as_columns, by_run_id
from backtrail.store.fields import field_of
from backtrail.store.groups import AMOUNTS, DECIMALS, FIGURES, LARGEST_FIRST, PERCENTILES, run_group
from backtrail.store.interface import RunGroup, StoredRun
from backtrail.store.query import RunQuery, Sort
from backtrail.store.sql import STORED_RUN, beyond, stored_run

_FEWEST_CANDIDATES = 16
_SELECT = f"SELECT at, run, revision, {STORED_RUN} FROM runs"
_ALL = 2**62


def find_run(database: ClickHouseDatabase, run: str) -> StoredRun | None:
    rows = database.rows(
        f"SELECT {STORED_RUN} FROM runs FINAL WHERE {by_run_id('run = :run')} AND state = 'run' "
        "ORDER BY revision DESC LIMIT 1",
        run=run,
    )
    return stored_run(*rows[0]) if rows else None


def list_runs(database: ClickHouseDatabase, query: RunQuery) -> list[StoredRun]:
    if query.sort:
        return [stored_run(*row) for row in _sorted(database, query, query.sort)]
    runs = list(islice(_by_time(database, query), query.limit or None))
    return runs[::-1] if query.upwards else runs


def group_runs(database: ClickHouseDatabase, query: RunQuery, name: str) -> list[RunGroup]:
    sql, sort = QuerySql(query), query.sort or LARGEST_FIRST
    if (field := field_of(name)) and field.kind == "number":
        key = sql.number(name)
    else:
        key = f"nullIf(arrayJoin(emptyArrayToSingle({sql.labels(name)})), '')"
    figures = {"key": key, "runs": "count()", "failed": "sum(failed)"}
    for amount in AMOUNTS:
        figures[amount] = f"round(sum({sql.number(amount)}), {DECIMALS})"
        figures[f"{amount}_gaps"] = f"countIf({sql.number(amount)} IS NULL AND {sql.number('turns')} > 0)"
    durations = f"arraySort(groupArray({sql.number('duration')}))"
    for p in PERCENTILES:
        rank = f"intDiv(length({durations}) * {p} + 99, 100)"
        figures[f"duration_p{p}"] = f"if(empty({durations}), NULL, {durations}[{rank}])"
    rows = database.rows(
        f"SELECT {', '.join(f'{figures[each]} AS group_{each}' for each in FIGURES)} FROM runs FINAL "
        f"WHERE {sql.where} AND {sql.searches()} GROUP BY group_key "
        f"ORDER BY group_{sort.field} {_way(sort)}, group_key LIMIT {query.limit or _ALL}",
        **sql.values,
    )
    return list(map(run_group, rows))


def _way(sort: Sort) -> str:
    return "DESC NULLS LAST" if sort.descending else "ASC NULLS LAST"


def _sorted(database: ClickHouseDatabase, query: RunQuery, sort: Sort) -> Sequence[Any]:
    """Find the page's places first, so that no other run's summary is read."""
    sql = QuerySql(query)
    keys = ["at"] if sort.field == "time" else [sql.number(sort.field)]
    if (field := field_of(sort.field)) and field.kind != "number":
        keys.append(f"nullIf({sql.labels(sort.field)}[1], '')")
    order = f"ORDER BY {''.join(f'{key} {_way(sort)}, ' for key in keys)}at DESC, run DESC"
    end = min(query.skip + (query.limit or _ALL), _ALL)
    places = f"SELECT at, run FROM runs FINAL WHERE {sql.where} AND {sql.searches()} {order} LIMIT {end}"
    page = f"SELECT {STORED_RUN} FROM runs FINAL WHERE (at, run) IN ({places}) AND state = 'run' {order}"
    return database.rows(f"{page} LIMIT {query.skip}, {end - query.skip}", **sql.values)


def _by_time(database: ClickHouseDatabase, query: RunQuery) -> Iterator[StoredRun]:
    """Read candidates in order and then confirm them, because FINAL over a whole table is slow."""
    sql = QuerySql(query)
    narrowed = f"{sql.where} AND {sql.narrowing(database)}"
    confirmed = f"{sql.where} AND {sql.searches('run IN :ids')}"
    way, sign = ("ASC", ">") if query.upwards else ("DESC", "<")
    size, onwards, values = min(max(query.limit or SLICE, _FEWEST_CANDIDATES), SLICE), "1", sql.values
    while found := database.rows(
        f"{_SELECT} WHERE {narrowed} AND {onwards} ORDER BY at {way}, run {way} LIMIT {size} "
        "SETTINGS max_block_size = 2048",  # or each part is read far past the page
        **values,
    ):
        by_place = {row[:2]: row for row in sorted(found, key=lambda row: row[2])}
        unsure = set(by_place) if query.searches else _replaced(database, by_place)
        rows = [row for place, row in by_place.items() if place not in unsure]
        if unsure:
            newest = f"{_SELECT} FINAL WHERE (at, run) IN arrayZip(:times, :ids) AND {confirmed}"
            rows += database.rows(newest, **as_columns(unsure), **values)
        yield from (stored_run(*row[3:]) for row in sorted(rows, reverse=not query.upwards))
        if len(found) < size:
            return
        values["last"], values["last_id"] = found[-1][:2]
        size, onwards = min(4 * size, SLICE), beyond("last", sign, "run")
        if query.searches and size == SLICE:  # matches are sparse, so gathering them is quicker after all
            narrowed = f"{sql.where} AND {sql.searches()}"


def _replaced(database: ClickHouseDatabase, rows: dict[tuple[int, str], Any]) -> set[tuple[int, str]]:
    """Return the places whose rows have a newer revision."""
    sql = "SELECT at, run, max(revision) FROM runs WHERE at IN :times AND run IN :ids GROUP BY at, run"
    newest = {row[:2]: row[2] for row in database.rows(sql, **as_columns(rows))}
    return {place for place, row in rows.items() if newest.get(place) != row[2]}
