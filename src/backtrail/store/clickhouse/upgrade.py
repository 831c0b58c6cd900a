"""Rewrites the rows of runs that were stored under another table of fields, as by an older Backtrail."""

from backtrail.store.batching import slices
from backtrail.store.clickhouse.chunks import read_spans, reindex_chunks
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import add_events, read_many_events
from backtrail.store.clickhouse.jobs import changing
from backtrail.store.clickhouse.reconcile import reconcile
from backtrail.store.clickhouse.rows import ComputedSummary, read_rows
from backtrail.store.fields import FIELDS_VERSION, backfilled
from backtrail.store.sql import beyond
from backtrail.trace.run_metrics import run_metrics
from backtrail.trace.times import from_us

_PAGE = 100_000


def upgrade_runs(database: ClickHouseDatabase) -> None:
    """Upgrade every such run, newest first. It can be interrupted, and run by several servers at once."""
    last = (2**62, "")
    while rows := database.rows(
        "SELECT at, run FROM runs FINAL WHERE fields_version != :version AND state = 'run' "
        f"AND {beyond('last', '<', 'run')} ORDER BY at DESC, run DESC LIMIT {_PAGE}",
        version=FIELDS_VERSION,
        last=last[0],
        last_id=last[1],
    ):
        for some in slices(run for _, run in rows):
            _upgrade(database, some)
        last = rows[-1]


def _upgrade(database: ClickHouseDatabase, runs: list[str]) -> None:
    with changing(database, runs) as left:
        logs = {run: log for run, log in read_many_events(database, runs).items() if log.arrivals}
        kept = [log for log in logs.values() if log.detail == "kept"]
        spans, _ = read_spans(database, kept)
        summaries = {}
        for run, row in read_rows(database, kept).items():
            if row.metrics:
                silent = row.metrics.summary.stop != "running"
                metrics = backfilled(
                    row.metrics, run_metrics(spans[run], from_us(row.stored_at), silent=silent)
                )
                summaries[run] = ComputedSummary(row.arrivals, metrics, row.process)
        reindexed = reindex_chunks(database, spans)
        events = [log.touch() for log in logs.values()]
        add_events(database, events)
        # Nothing is dropped here, so only a run whose chunks were written again may need a new sweep.
        changes = reconcile(database, logs, events, summaries)
        left += [(job, times) for job, times in changes if job.job == "running" or job.run in reindexed]
