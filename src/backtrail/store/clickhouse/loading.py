"""Taking in what another store holds, as it is there. Doing it again changes nothing."""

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
    """Feedback must be there already. What this store has dropped stays dropped."""
    with changing(database, (run.id for run in runs)) as left:
        ledgers = read_many_events(database, (run.id for run in runs))
        chunks: list[Chunk] = []
        facts: list[RunEvent] = []
        bases = {}
        for run in runs:
            ledger = ledgers[run.id]
            own = [make_chunk(run.id, run.seen_at, run.spans, run.mentions)] if run.spans else []
            chunks += own if ledger.detail == "kept" else []
            # An arrival with no spans keeps the time from which the run's age counts.
            arrivals = {
                *ledger.arrivals,
                RunEvent(run.id, "spans", run.stored_at),
                *(chunk.fact for chunk in own),
            }
            bases[run.id] = basis = ComputedSummary(len(arrivals), run.digest, run.process)
            facts += [*arrivals, RunEvent(run.id, "place", basis.place(run.stored_at)), *_marks(run, ledger)]
        add_chunks(database, chunks)
        add_events(database, facts)
        add_entries(database, (entry for run in runs if ledgers[run.id].vault for entry in run.sealed))
        chores = reconcile(database, bases, bases)
        # A run that is new here came without what it has dropped, so there is nothing of it to sweep.
        left += [each for each in chores if each[0].job == "running" or ledgers[each[0].run].arrivals]


def _marks(run: RunDump, ledger: RunEvents) -> list[RunEvent]:
    marks = [ledger.touch()]
    if run.detail != "kept" and ledger.detail == "kept":
        marks.append(ledger.next("frozen", run.detail))
    elif not run.vault and ledger.vault:
        marks.append(ledger.next("values"))
    if run.pinned or ledger.pinned:
        marks.append(ledger.next("pin" if run.pinned else "unpin"))
    return marks


def load_bases(database: ClickHouseDatabase, entries: Sequence[Sealed]) -> None:
    """Entries of runs whose values are dropped, which stay only while a held history builds on them."""
    add_entries(database, entries)
    ledgers = read_many_events(database, (entry.run for entry in entries)).values()
    chores = [Job("values", ledger.run, ledger.stored_at if ledger.arrivals else 0) for ledger in ledgers]
    change_jobs(database, [(chore, 1) for chore in chores])


def read_whole(database: ClickHouseDatabase, runs: Sequence[str]) -> dict[str, RunDump]:
    ledgers = read_many_events(database, runs)
    rows = read_rows(database, ledgers.values())
    detailed = [run for run, row in rows.items() if row.detail == "kept"]
    spans, _ = read_spans(database, [ledgers[run] for run in detailed])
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
            digest=row.digest,
            spans=spans.get(run, []),
            mentions=list(mentions[run]),
            sealed=sealed[run],
        )
        for run, row in rows.items()
    }
