"""Reads and writes the `runs` table, which is ordered by time. A run that moves leaves a void row behind."""

from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple

from backtrail.store.batching import slices
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import RunEvents
from backtrail.store.codec import pack, unpack_summary
from backtrail.store.fields import FIELDS, FIELDS_VERSION, field_values
from backtrail.store.interface import Detail
from backtrail.store.sql import COLUMNS, column_values
from backtrail.trace.run_metrics import RunMetrics
from backtrail.trace.times import to_us


class RunRow(NamedTuple):
    at: int
    run: str
    revision: int
    state: Literal["void", "trace", "run"] = "void"  # a trace has no model, tool or agent span yet
    stored_at: int = 0
    seen_at: int = 0
    arrivals: int = 0  # how many of them the summary covers
    process: str = ""
    pinned: int = 0
    detail: Detail = "kept"
    vault: int = 0
    fields_version: int = FIELDS_VERSION
    metrics: RunMetrics | None = None  # all other columns are computed from this


class ComputedSummary(NamedTuple):
    """The metrics computed from a run's first `arrivals` chunks."""

    arrivals: int
    metrics: RunMetrics | None
    process: str

    def place(self, stored_at: int) -> int:
        started = self.metrics.summary.started_at if self.metrics else None
        return to_us(started) if started else stored_at


_OWN_COLUMNS = RunRow._fields[:-1]
# `counted` is read from the `tally` column. Among the labels it would make every query four times slower.
_FIELDS = [field for field in FIELDS.values() if field.name != "counted"]


def make_row(log: RunEvents, computed: ComputedSummary) -> RunRow:
    return RunRow(
        at=computed.place(log.stored_at),
        run=log.run,
        revision=log.revision,
        state="run" if computed.metrics else "trace",
        stored_at=log.stored_at,
        seen_at=log.seen_at,
        arrivals=computed.arrivals,
        process=computed.process if log.detail == "kept" else "",
        pinned=int(log.pinned),
        detail=log.detail,
        vault=int(log.vault),
        metrics=computed.metrics,
    )


def add_rows(database: ClickHouseDatabase, rows: Iterable[RunRow]) -> None:
    def values(row: RunRow) -> tuple[Any, ...]:
        run = row.metrics
        derived = (pack(run.cohort), run.counters, *field_values(run, _FIELDS)) if run else (b"", {}, {}, {})
        return *row[:-1], *column_values(run), *derived  # the server stores a null as the column's default

    columns = (*_OWN_COLUMNS, *COLUMNS, "cohort", "tally", "labels", "numbers")
    database.insert("runs", columns, map(values, rows))


def by_run_id(condition: str) -> str:
    """Turn a condition on run ids into one on the primary key, which avoids reading the whole table."""
    return f"(at, run) IN (SELECT time, run FROM facts WHERE kind = 'place' AND {condition})"


def read_rows(database: ClickHouseDatabase, logs: Iterable[RunEvents]) -> dict[str, RunRow]:
    """Return the runs' current rows. A run with no row at any place in its log is left out."""
    sql = (
        f"SELECT {', '.join(_OWN_COLUMNS)}, summary, tally FROM runs FINAL "
        "WHERE at IN :times AND run IN :ids AND state != 'void'"
    )
    places = sorted((place, log.run) for log in logs for place in log.places)
    rows = [_row(*row) for some in slices(places) for row in database.rows(sql, **as_columns(some))]
    return {row.run: row for row in sorted(rows, key=lambda row: row.revision)}


def _row(*values: Any) -> RunRow:
    *own, summary, counters = values
    return RunRow(*own)._replace(metrics=RunMetrics(unpack_summary(summary), counters) if summary else None)


def as_columns(places: Collection[tuple[int, str]]) -> dict[str, Any]:
    return {"times": [at for at, _ in places], "ids": [run for _, run in places]}
