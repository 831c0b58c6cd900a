"""Looks at each changed run once more, a minute later, when lagging replicas have caught up.

A writer waits for its own rows, but cannot know that a read lacked those of another write. So it may have
computed a run's row, and a reader may have summed a rollup, from a part of what was stored.
"""

from backtrail.store.batching import slices
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import RunEvents, read_many_events
from backtrail.store.clickhouse.feedback import feedback_on
from backtrail.store.clickhouse.jobs import change_jobs, closing, open_jobs
from backtrail.store.clickhouse.reconcile import WRITE_TIME, update_rows
from backtrail.store.clickhouse.rollups import note_changes
from backtrail.store.clickhouse.rows import RunRow, read_rows
from backtrail.trace.times import now, to_us


def recheck(database: ClickHouseDatabase) -> None:
    due = open_jobs(database, "job = 'recheck' AND time < :end", end=to_us(now() - WRITE_TIME))
    for some in slices(due):
        logs = read_many_events(database, (job.run for job in some))
        rows, reports = read_rows(database, logs.values()), feedback_on(database, logs)
        # A row does not record which feedback it was computed from.
        doubtful = {run for run, log in logs.items() if reports[run] or not _agrees(rows.get(run), log)}
        left = update_rows(database, doubtful, interrupted=doubtful)
        note_changes(database, (place for log in logs.values() for place in log.places))
        change_jobs(database, left + closing({job: due[job] for job in some}))


def _agrees(row: RunRow | None, log: RunEvents) -> bool:
    if row is None:
        return log.gone
    return (row.revision, row.arrivals) == (log.revision, len(log.arrivals))
