"""Rows of the `runs` table, which is ordered by time. A run that moves leaves a void row at its old place."""

from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple

from backtrail.store.batching import slices
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import RunEvents
from backtrail.store.codec import pack, unpack_summary
from backtrail.store.interface import Detail, StoredRun
from backtrail.trace.run_metrics import RunMetrics
from backtrail.trace.times import from_us, to_us


class RunRow(NamedTuple):
    at: int
    run: str
    revision: int
    state: Literal["void", "trace", "run"] = "void"  # a trace is no run yet
    stored_at: int = 0
    seen_at: int = 0
    arrivals: int = 0  # how many of them the summary covers
    process: str = ""
    pinned: int = 0
    detail: Detail = "kept"
    vault: int = 0
    agent: str = ""
    env: str = ""
    version: str | None = None
    session: str | None = None
    stop: str = ""
    failed: int = 0
    notable: int = 0
    replay_of: str | None = None
    cohort: bytes = b""
    summary: bytes = b""
    tally: dict[str, int] = {}  # noqa: RUF012

    @property
    def metrics(self) -> RunMetrics | None:
        return RunMetrics(unpack_summary(self.summary), self.tally) if self.state == "run" else None


class ComputedSummary(NamedTuple):
    """What was worked out from a run's first so many arrivals."""

    arrivals: int
    metrics: RunMetrics | None
    process: str

    def place(self, stored_at: int) -> int:
        started = self.metrics.summary.started_at if self.metrics else None
        return to_us(started) if started else stored_at


RUN_COLUMNS = "summary, at, stored_at, pinned, detail, vault"


def as_run(summary: bytes, at: int, stored_at: int, pinned: int, detail: Detail, vault: int) -> StoredRun:
    return StoredRun(
        unpack_summary(summary), from_us(at), from_us(stored_at), bool(pinned), detail, bool(vault)
    )


def make_row(log: RunEvents, computed: ComputedSummary) -> RunRow:
    row = RunRow(
        at=computed.place(log.stored_at),
        run=log.run,
        revision=log.revision,
        state="trace",
        stored_at=log.stored_at,
        seen_at=log.seen_at,
        arrivals=computed.arrivals,
        process=computed.process if log.detail == "kept" else "",
        pinned=int(log.pinned),
        detail=log.detail,
        vault=int(log.vault),
    )
    return _with_metrics(row, computed.metrics) if computed.metrics else row


def _with_metrics(row: RunRow, run: RunMetrics) -> RunRow:
    summary = run.summary
    return row._replace(
        state="run",
        agent=summary.agent,
        env=summary.env or "",
        version=summary.version,
        session=summary.session,
        stop=summary.stop,
        failed=int(summary.failed),
        notable=int(run.notable),
        replay_of=summary.replay_of,
        cohort=pack(run.cohort),
        summary=pack(summary),
        tally=run.tally,
    )


def by_run_id(condition: str) -> str:
    """Picks rows by a condition on their ids, without reading the table through."""
    return f"(at, run) IN (SELECT time, run FROM facts WHERE kind = 'place' AND {condition})"


def read_rows(database: ClickHouseDatabase, logs: Iterable[RunEvents]) -> dict[str, RunRow]:
    """Leaves out a run that has no row at any place that its ledger knows."""
    sql = (
        f"SELECT {', '.join(RunRow._fields)} FROM runs FINAL "
        "WHERE at IN :times AND run IN :ids AND state != 'void'"
    )
    places = sorted((place, log.run) for log in logs for place in log.places)
    rows = [RunRow(*row) for some in slices(places) for row in database.rows(sql, **as_columns(some))]
    return {row.run: row for row in sorted(rows, key=lambda row: row.revision)}


def as_columns(places: Collection[tuple[int, str]]) -> dict[str, Any]:
    return {"times": [at for at, _ in places], "ids": [run for _, run in places]}
