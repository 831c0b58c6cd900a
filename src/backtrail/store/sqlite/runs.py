"""Writes spans and feedback, and keeps each run's row and the rollups consistent with them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from msgspec import Struct, json

from backtrail.store.batching import summary_may_lag, within_limit
from backtrail.store.codec import (
    latest,
    pack,
    pack_spans,
    unpack_counters,
    unpack_feedback,
    unpack_spans,
    unpack_summary,
)
from backtrail.store.fields import backfilled
from backtrail.store.interface import RunPart
from backtrail.store.liveness import process_of
from backtrail.store.sql import COLUMNS, column_values
from backtrail.store.sqlite.database import Connection, Rows, SQLiteDatabase
from backtrail.store.sqlite.mentions import merge_mentions, pack_mentions
from backtrail.store.sqlite.rollups import RollupChanges
from backtrail.trace.counters import without_labels
from backtrail.trace.records import Feedback, Span
from backtrail.trace.run_metrics import RunMetrics, run_metrics, with_feedback
from backtrail.trace.times import from_us, to_us

SEQ_OF_RUN = "(SELECT seq FROM runs WHERE id = ?)"
AMONG = "IN (SELECT value FROM json_each(?))"
METRICS_COLUMNS = ", ".join(("at", *COLUMNS, "tally"))
_METRICS_MARKS = ", ".join("?" * (len(COLUMNS) + 2))
_BACKFILL_SLICE = 200
_FULL_CHUNK_BYTES = 2**18  # a larger one is not merged, so that a long run can be handled a chunk at a time


class Arrival:
    """A part of a run, prepared outside the write lock."""

    def __init__(self, part: RunPart, at: datetime) -> None:
        self._spans = spans = latest(part.spans)
        self.part = part
        self.at = to_us(at)
        self.chunk = pack_mentions(part.mentions), pack_spans(spans)
        self.process = process_of(spans) or None
        self._as_new_run: tuple[RunMetrics | None, tuple[Any, ...]] | None = None
        if any(span.parent is None for span in spans):  # then it is most likely the whole run
            self.as_new_run()

    def as_new_run(self) -> tuple[RunMetrics | None, tuple[Any, ...]]:
        """Return the run's metrics and their columns, if this is all that there is of it so far."""
        if self._as_new_run is None:
            metrics = run_metrics(self._spans, from_us(self.at))
            self._as_new_run = metrics, metrics_columns(metrics, self.at)
        return self._as_new_run


class _Row(Struct):
    seq: int
    id: str
    stored_at: int
    received: int
    detail: str
    vault: int
    at: int | None
    summary: bytes | None
    tally: bytes | None

    @property
    def metrics(self) -> RunMetrics | None:
        if self.summary is None or self.tally is None:
            return None
        return RunMetrics(unpack_summary(self.summary), unpack_counters(self.tally))


_FIND = f"SELECT {', '.join(_Row.__struct_fields__)} FROM runs WHERE id = ?"


@contextmanager
def editing_runs(database: SQLiteDatabase) -> Iterator["RunEditor"]:
    with database.write() as connection:
        editor = RunEditor(connection)
        yield editor
        editor.rollups.apply(connection)


class RunEditor:
    """Changes runs within one transaction."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.rollups = RollupChanges()
        self.lost = 0  # spans past a run's limit
        self._execute = connection.cursor().execute

    def add(self, arrivals: list[Arrival]) -> None:
        """Store the arrivals table by table, since each statement releases the GIL and must get it back."""
        ids = (pack_ids([arrival.part.id for arrival in arrivals]),)
        known = {run for (run,) in self._execute(f"SELECT id FROM runs WHERE id {AMONG}", ids)}
        reported = [
            run for (run,) in self._execute(f"SELECT DISTINCT run FROM feedback WHERE run {AMONG}", ids)
        ]
        self._add_new([arrival for arrival in arrivals if arrival.part.id not in known])
        for arrival in arrivals:
            if arrival.part.id in known:
                self._extend(arrival)
        self.connection.executemany(
            "INSERT OR IGNORE INTO vault SELECT seq, ?2, (SELECT seq FROM runs WHERE id = ?3), ?4, ?5 "
            "FROM runs WHERE id = ?1 AND vault",
            [
                (e.run, e.id, e.base_run, e.base_id, e.blob)
                for arrival in arrivals
                for e in arrival.part.sealed
            ],
        )
        for run in set(reported) - known:
            self._apply_feedback(run)

    def add_feedback(self, report: Feedback) -> None:
        self._execute(
            "INSERT INTO feedback VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET at = ?3, record = ?4",
            (report.id, report.run, to_us(report.at), pack(report)),
        )
        self._apply_feedback(report.run)

    def summarise_again(self, run: str, *, silent: bool = False) -> None:
        """Compute a run's summary again, and merge its latest chunks into one without repeated spans."""
        row = self._row(run)
        if row is None or row.detail != "kept":
            return
        chunks: Rows = self._execute(
            "SELECT rowid, mentions, spans FROM chunks WHERE run = ? ORDER BY rowid", (row.seq,)
        ).fetchall()
        large = max((n for n, chunk in enumerate(chunks, 1) if len(chunk[2]) > _FULL_CHUNK_BYTES), default=0)
        spans: list[Span] = unpack_spans(chunk for _, _, chunk in chunks[large:])
        if len(chunks) > large + 1:
            mentions = merge_mentions(stored for _, stored, _ in chunks[large:])
            self._execute("DELETE FROM chunks WHERE run = ? AND rowid >= ?", (row.seq, chunks[large][0]))
            self._execute("INSERT INTO chunks VALUES (?, ?, ?)", (row.seq, mentions, pack_spans(spans)))
        if large:
            del chunks, spans
            spans = self._spans(row)
        self._execute("UPDATE runs SET digested = received WHERE seq = ?", (row.seq,))
        self._replace_metrics(row, run_metrics(spans, from_us(row.stored_at), silent=silent))

    def scrub_counters(self, run: str, is_erased: Callable[[str], bool]) -> None:
        if (row := self._row(run)) and (old := row.metrics):
            self._replace_metrics(row, RunMetrics(old.summary, without_labels(old.counters, is_erased)))

    def backfill(self) -> None:
        """Give some summaries of an older format what they lack, where their spans remain."""
        taken = f"DELETE FROM outdated WHERE run IN (SELECT run FROM outdated LIMIT {_BACKFILL_SLICE})"
        for (run,) in self._execute(f"{taken} RETURNING (SELECT id FROM runs WHERE seq = run)").fetchall():
            if (row := self._row(str(run))) and row.detail == "kept" and (stored := row.metrics):
                fresh = run_metrics(
                    self._spans(row), from_us(row.stored_at), silent=stored.summary.stop != "running"
                )
                self._replace_metrics(row, backfilled(stored, fresh))

    def _add_new(self, arrivals: list[Arrival]) -> None:
        last = self._execute("SELECT seq FROM sqlite_sequence WHERE name = 'runs'").get or 0
        numbered = list(enumerate(arrivals, last + 1))
        self.connection.executemany(
            f"INSERT INTO runs (seq, id, stored_at, seen_at, received, digested, process, {METRICS_COLUMNS}) "
            f"VALUES (?1, ?2, ?3, ?3, ?4, ?4, ?5, {_METRICS_MARKS})",
            [
                (seq, new.part.id, new.at, len(new.part.spans), new.process, *new.as_new_run()[1])
                for seq, new in numbered
            ],
        )
        self.connection.executemany(
            "INSERT INTO chunks VALUES (?, ?, ?)",
            [(seq, *new.chunk) for seq, new in numbered],
        )
        self._execute("INSERT INTO unindexed SELECT seq FROM runs WHERE seq > ?", (last,))
        for metrics, columns in map(Arrival.as_new_run, arrivals):
            if metrics:
                self.rollups.count(columns[0], metrics, +1)

    def _extend(self, arrival: Arrival) -> None:
        part = arrival.part
        row = self._row(part.id)
        if row is None or row.detail != "kept":
            return
        if (allowed := within_limit(part, row.received)) is not part:
            self.lost += len(part.spans) - len(allowed.spans)
            part.sealed = allowed.sealed
            if not allowed.spans:
                return
            part, arrival = allowed, Arrival(allowed, from_us(arrival.at))
        received = row.received + len(part.spans)
        seen = (received, arrival.at, arrival.process)
        self._execute(
            "INSERT INTO chunks VALUES (?, ?, ?); INSERT OR IGNORE INTO unindexed VALUES (?);"
            "UPDATE runs SET received = ?, seen_at = ?, process = coalesce(?, process) WHERE seq = ?",
            (row.seq, *arrival.chunk, row.seq, *seen, row.seq),
        )
        if not summary_may_lag(row.received, len(part.spans)):
            self.summarise_again(part.id)

    def _apply_feedback(self, run: str) -> None:
        if row := self._row(run):
            self._replace_metrics(row, row.metrics)

    def _replace_metrics(self, row: _Row, new: RunMetrics | None) -> None:
        reports: Rows = self._execute(
            "SELECT record FROM feedback WHERE run = ? ORDER BY at, id", (row.id,)
        ).fetchall()
        if new and reports:
            new = with_feedback(
                new, [unpack_feedback(report) for (report,) in reports], lambda: self._spans(row)
            )
        columns = metrics_columns(new, row.stored_at)
        if (old := row.metrics) and row.at is not None:
            self.rollups.count(row.at, old, -1)
        if new:
            self.rollups.count(columns[0], new, +1)
        self._execute(
            f"UPDATE runs SET ({METRICS_COLUMNS}) = ({_METRICS_MARKS}) WHERE seq = ?", (*columns, row.seq)
        )

    def _spans(self, row: _Row) -> list[Span]:
        chunks = self._execute("SELECT spans FROM chunks WHERE run = ? ORDER BY rowid", (row.seq,))
        return unpack_spans(chunk for (chunk,) in chunks)

    def _row(self, run: str) -> _Row | None:
        found: Rows = self._execute(_FIND, (run,)).fetchall()
        return _Row(*found[0]) if found else None


def pack_ids(ids: list[str]) -> str:
    """Encode ids for `json_each`, which takes a list of any length as one parameter."""
    return json.encode(ids).decode()


def metrics_columns(run: RunMetrics | None, stored_at: int) -> tuple[Any, ...]:
    """Return the values of `METRICS_COLUMNS`."""
    started = run.summary.started_at if run else None
    at = to_us(started) if started else stored_at
    return at if run else None, *column_values(run), pack(run.counters) if run else None
