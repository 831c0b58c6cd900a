"""Drops data in ClickHouse. An event hides it at once, and `compaction.py` removes the bytes later."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from backtrail.store.batching import slices
from backtrail.store.clickhouse.compaction import SWEEP_JOBS, merge_versions, sweep
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import RunEvent, RunEvents, read_listed_events, read_many_events
from backtrail.store.clickhouse.jobs import Job, change_jobs
from backtrail.store.clickhouse.lag import read_until
from backtrail.store.clickhouse.recheck import recheck
from backtrail.store.clickhouse.reconcile import append_events, erasable, label_field
from backtrail.store.clickhouse.rollups import drop_stale_rollups
from backtrail.store.clickhouse.rows import RunRow, read_rows
from backtrail.store.codec import unpack_summary
from backtrail.store.interface import Detail, RetentionRow
from backtrail.store.periods import LATEST
from backtrail.trace.records import Summary
from backtrail.trace.times import from_us, to_us

_PAGE = 100_000


class ClickHouseEraser:
    def __init__(self, database: ClickHouseDatabase, catch_up: Callable[[], None]) -> None:
        self._database = database
        self._catch_up = catch_up
        self._unswept: list[Job] = []  # opened here since the last sweep

    def retention_rows(self, stored_before: datetime) -> Iterator[RetentionRow]:
        columns = (
            "agent, if(replay_of IS NULL, session, NULL), "
            "state = 'run', notable OR stop = 'running', pinned, vault"
        )
        for at, run, agent, session, *flags in self._stored_before(stored_before, columns, "detail = 'kept'"):
            is_run, notable, pinned, vault = map(bool, flags)
            yield RetentionRow(run, agent, from_us(at), is_run, notable, pinned, "kept", vault, session)

    def summaries(self, is_wanted: Callable[[object], bool]) -> Iterator[list[Summary]]:
        for rows in slices(self._stored_before(LATEST, "summary", "state = 'run'")):
            yield [unpack_summary(summary) for *_, summary in rows]

    def drop_values(self, runs: Sequence[str]) -> None:
        self._append(runs, lambda run: [run.next("values")] if run.vault and not run.pinned else [])

    def drop_detail(self, runs: Sequence[str], why: Detail) -> None:
        frozen: list[RunEvents] = []

        def freeze(run: RunEvents) -> list[RunEvent]:
            if run.detail != "kept" or (run.pinned and why != "forgotten"):
                return []
            frozen.append(run)
            return [run.next("frozen", why)]

        self._append(runs, freeze)
        self._drop_runs([run for run, row in self._rows_of(frozen).items() if row.state == "trace"])

    def scrub(self, summaries: Sequence[Summary]) -> None:
        """Record which fields to erase. Only their names are stored, so nothing here needs erasing later."""
        for some in slices(summaries):
            stored = self._rows_of(read_listed_events(self._database, [summary.id for summary in some]))
            erased = {
                summary.id: erasable(old.summary) - erasable(summary)
                for summary in some
                if summary.id in stored and (old := stored[summary.id].metrics)
            }
            self._erase_fields(erased)

    def scrub_labels(self, labels: Sequence[str], among: Collection[str] | None = None) -> None:
        self._catch_up()
        found = self._database.rows_among(
            "SELECT run, arrayJoin(arrayPopFront(splitByChar('\\t', arrayJoin(mapKeys(tally))))) AS label "
            "FROM runs FINAL WHERE state = 'run' AND label IN :ids",
            labels,
        )
        erased: defaultdict[str, set[str]] = defaultdict(set)
        for run, label in found:
            if among is None or run in among:
                erased[run].add(label_field(label))
        self._erase_fields(erased)

    def drop_summaries(self, stored_before: datetime) -> int:
        old = {row[1]: row[2] for row in self._stored_before(stored_before, "state = 'run'", "NOT pinned")}
        self._drop_runs(list(old))
        database, cutoff = self._database, to_us(stored_before)
        if database.rows("SELECT 1 FROM losses WHERE hour < :cutoff LIMIT 1", cutoff=cutoff):
            database.mutate("losses", "DELETE WHERE hour < :cutoff", [{"cutoff": cutoff}])
        reported = database.rows("SELECT run FROM feedback GROUP BY run HAVING max(at) < :end", end=cutoff)
        logs = read_many_events(database, (run for (run,) in reported)).values()
        change_jobs(database, [(Job("feedback", each.run, 0), 1) for each in logs if not each.arrivals])
        return sum(old.values())

    def compact(self) -> None:
        self._catch_up()
        own, self._unswept = self._unswept, []
        sweep(self._database, own)
        drop_stale_rollups(self._database)
        # The table holds the evals' results, which `forget` replaces.
        merge_versions(self._database, "documents", "shelf, key")
        self._database.await_removal(["documents"])

    def _append(self, runs: Iterable[str], decide: Callable[[RunEvents], list[RunEvent]]) -> None:
        jobs = append_events(self._database, runs, decide)
        self._unswept += [job for job, _ in jobs if job.job in SWEEP_JOBS]

    def _rows_of(self, logs: list[RunEvents]) -> dict[str, RunRow]:
        return read_until(
            self._database,
            lambda: read_rows(self._database, logs),
            lambda rows: all(log.run in rows or log.gone for log in logs),
        )

    def _erase_fields(self, erased: dict[str, set[str]]) -> None:
        self._append(erased, lambda run: [run.next("scrub", field) for field in erased[run.run]])

    def _drop_runs(self, runs: list[str]) -> None:
        self._append(runs, lambda run: [] if run.pinned else [run.next("gone")])

    def _stored_before(self, end: datetime, columns: str, condition: str) -> Iterator[Sequence[Any]]:
        """Yield `stored_at`, `run` and these columns for each row, in the order stored."""
        self._catch_up()
        recheck(self._database)
        last: Sequence[Any] = (-1, "")
        while rows := self._database.rows(
            f"SELECT stored_at, run, {columns} FROM runs FINAL WHERE state != 'void' AND {condition} "
            "AND stored_at < :end AND stored_at >= :time AND (stored_at > :time OR run > :run) "
            f"ORDER BY stored_at, run LIMIT {_PAGE}",
            end=to_us(end),
            time=last[0],
            run=last[1],
        ):
            yield from rows
            if len(rows) < _PAGE:
                return
            last = rows[-1]
