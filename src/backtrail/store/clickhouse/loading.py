"""Loads runs exactly as another store holds them. Loading them again changes nothing."""

from collections.abc import Sequence

from backtrail.store.clickhouse.chunks import Chunk, add_chunks, make_chunk, read_mentions, read_spans
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import RunEvent, RunEvents, add_events, read_many_events
from backtrail.store.clickhouse.jobs import Job, change_jobs, changing
from backtrail.store.clickhouse.reconcile import reconcile
from backtrail.store.clickhouse.rows import ComputedSummary, read_rows
from backtrail.store.clickhouse.vault import add_entries, own_entries
from backtrail.store.interface import Sealed
from backtrail.store.run_dump import RunDump


def load_runs(database: ClickHouseDatabase, runs: Sequence[RunDump]) -> None:
    """Load runs, whose feedback must be here already. What this store has dropped stays dropped."""
    with changing(database, (run.id for run in runs)) as left:
        logs = read_many_events(database, (run.id for run in runs))
        chunks: list[Chunk] = []
        events: list[RunEvent] = []
        summaries = {}
        for run in runs:
            log = logs[run.id]
            own = [make_chunk(run.id, run.seen_at, run.spans, run.mentions)] if run.spans else []
            chunks += own if log.detail == "kept" else []
            # An arrival with no spans keeps the time from which the run's age counts.
            arrivals = {
                *log.arrivals,
                RunEvent(run.id, "spans", run.stored_at),
                *(chunk.event for chunk in own),
            }
            summaries[run.id] = computed = ComputedSummary(len(arrivals), run.metrics, run.process)
            events += [*arrivals, RunEvent(run.id, "place", computed.place(run.stored_at)), *_marks(run, log)]
        add_chunks(database, chunks)
        add_events(database, events)
        add_entries(database, (entry for run in runs if logs[run.id].vault for entry in run.sealed))
        jobs = reconcile(database, summaries, events, summaries)
        # A run that is new here came without what it has dropped, so there is nothing of it to sweep.
        left += [each for each in jobs if each[0].job == "running" or logs[each[0].run].arrivals]


def _marks(run: RunDump, log: RunEvents) -> list[RunEvent]:
    marks = [log.touch()]
    if run.detail != "kept" and log.detail == "kept":
        marks.append(log.next("frozen", run.detail))
    elif not run.vault and log.vault:
        marks.append(log.next("values"))
    if run.pinned or log.pinned:
        marks.append(log.next("pin" if run.pinned else "unpin"))
    return marks


def load_bases(database: ClickHouseDatabase, entries: Sequence[Sealed]) -> None:
    """Load vault entries of expired runs. They stay only while a stored history builds on them."""
    add_entries(database, entries)
    logs = read_many_events(database, (entry.run for entry in entries)).values()
    jobs = [Job("values", log.run, log.stored_at if log.arrivals else 0) for log in logs]
    change_jobs(database, [(job, 1) for job in jobs])


def read_dumps(database: ClickHouseDatabase, runs: Sequence[str]) -> dict[str, RunDump]:
    logs = read_many_events(database, runs)
    rows = read_rows(database, logs.values())
    detailed = [run for run, row in rows.items() if row.detail == "kept"]
    spans, _ = read_spans(database, [logs[run] for run in detailed])
    mentions = read_mentions(database, detailed)
    sealed: dict[str, list[Sealed]] = {run: [] for run in rows}
    for entry in own_entries(database, (run for run, row in rows.items() if row.vault)).values():
        sealed[entry.run].append(entry)
    return {
        run: RunDump(
            id=run,
            stored_at=row.stored_at,
            seen_at=row.seen_at,
            pinned=bool(row.pinned),
            detail=row.detail,
            vault=bool(row.vault),
            process=row.process,
            metrics=row.metrics,
            spans=spans.get(run, []),
            mentions=list(mentions[run]),
            sealed=sealed[run],
        )
        for run, row in rows.items()
    }
