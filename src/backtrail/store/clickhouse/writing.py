"""Writes a batch. Every step can be repeated, and after a crash an open job leads to what is unfinished."""

import os
from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from backtrail.store.batching import summary_may_lag, within_limit
from backtrail.store.clickhouse.chunks import Chunk, add_chunks, make_chunk
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import RunEvent, RunEvents, add_events, read_many_events
from backtrail.store.clickhouse.feedback import add_feedback
from backtrail.store.clickhouse.jobs import Job, changing
from backtrail.store.clickhouse.lag import confirm
from backtrail.store.clickhouse.reconcile import reconcile
from backtrail.store.clickhouse.rows import ComputedSummary
from backtrail.store.clickhouse.vault import add_entries
from backtrail.store.codec import latest
from backtrail.store.interface import Batch, RunPart, Sealed
from backtrail.store.liveness import process_of
from backtrail.store.periods import floor
from backtrail.trace.run_metrics import run_metrics
from backtrail.trace.times import from_us, now, to_us


def write_batch(database: ClickHouseDatabase, batch: Batch) -> None:
    reported = {report.run for report in batch.feedback}
    runs = reported | {part.id for part in batch.runs}
    with changing(database, runs) as left:
        # Before the events are read: then either this sees the run, or the run's writer sees the feedback.
        add_feedback(database, batch.feedback)
        confirm(database, "feedback", "id", ((report.run, report.id) for report in batch.feedback))
        logs = read_many_events(database, runs)
        pending = _PendingWrites()
        # A microsecond apart, runs that have no times of their own keep the order in which they came.
        for time, part in enumerate(batch.runs, to_us(now())):
            if logs[part.id].detail == "kept":
                pending.add(part, logs[part.id], time)
        add_chunks(database, pending.chunks)
        # Before their events: a batch that is sent again skips the chunks that have one.
        confirm(database, "chunks", "key", ((chunk.run, chunk.key) for chunk in pending.chunks))
        events = pending.events + [logs[run].touch() for run in reported if logs[run].arrivals]
        add_events(database, events)
        add_entries(database, pending.sealed)
        confirm(database, "vault", "id", ((entry.run, entry.id) for entry in pending.sealed))
        left += reconcile(database, pending.due | reported, events, pending.summaries, batch.feedback)
        left += [(job, 1) for job in pending.behind]
    add_losses(database, now(), Counter(batch.losses) + Counter(spans_run_too_large=pending.lost))


def add_losses(
    database: ClickHouseDatabase, at: datetime, losses: Mapping[str, int], batch: str | None = None
) -> None:
    """Count losses once for each batch name, so that an insert which is retried adds nothing."""
    hour, name = to_us(floor(at, "hour")), batch or os.urandom(8).hex()
    rows = [(hour, reason, name, count) for reason, count in losses.items()]
    database.insert("losses", ("hour", "reason", "batch", "count"), rows)


class _PendingWrites:
    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self.events: list[RunEvent] = []
        self.summaries: dict[str, ComputedSummary] = {}
        self.due: set[str] = set()
        self.behind: list[Job] = []
        self.sealed: list[Sealed] = []
        self.lost = 0  # spans past a run's limit

    def add(self, sent: RunPart, log: RunEvents, time: int) -> None:
        part = within_limit(sent, log.received)
        self.lost += len(sent.spans) - len(part.spans)
        self.sealed += part.sealed if log.vault else []
        if sent.spans and not part.spans:
            return
        spans = latest(part.spans)
        chunk = make_chunk(part.id, log.next("spans", time=time).time, spans, part.mentions)
        if not (log.arrivals and log.arrivals[-1].key == chunk.key):
            self.chunks.append(chunk)
            self.events.append(chunk.event)
        if not log.arrivals:
            computed = self.summaries[part.id] = ComputedSummary(
                1, run_metrics(spans, from_us(chunk.time)), process_of(spans)
            )
            self.events.append(RunEvent(part.id, "place", computed.place(chunk.time)))
        if summary_may_lag(log.received, chunk.size):
            self.behind.append(Job("behind", part.id, chunk.time))
        else:
            self.due.add(part.id)
