"""Keeps known values in ClickHouse, and replaces chunks and vault entries with masked copies."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime

from msgspec import msgpack

from backtrail.store.batching import slices
from backtrail.store.clickhouse.chunks import Chunk, add_chunks, make_chunk
from backtrail.store.clickhouse.compaction import sweep
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import add_events, read_many_events
from backtrail.store.clickhouse.feedback import feedback_on
from backtrail.store.clickhouse.jobs import Job, change_jobs, changing, closing, open_jobs
from backtrail.store.clickhouse.lag import confirm
from backtrail.store.clickhouse.reconcile import reconcile
from backtrail.store.clickhouse.rollups import drop_stale_rollups
from backtrail.store.clickhouse.vault import add_entries
from backtrail.store.interface import KnownRecord, RemaskTask, Sealed, SpanEditor
from backtrail.store.known import RETIRED, is_run_id
from backtrail.trace.records import Feedback, Span
from backtrail.trace.times import now, to_us

_PAGE = 5000
_HEADER = "run, id, session, holds"
_WHOLE_SESSION, _SEALED_TOO = 1, 2


def add_records(database: ClickHouseDatabase, records: Sequence[KnownRecord]) -> None:
    time = to_us(now())
    rows = [(each.run, each.id, each.session, each.holds, each.blob, time) for each in records]
    database.insert("known", (*KnownRecord.__struct_fields__, "time"), rows)
    confirm(database, "known", "id", ((each.run, each.id) for each in records))


class ClickHouseKnown:
    def __init__(self, database: ClickHouseDatabase) -> None:
        self._database = database

    def records(self, runs: Collection[str]) -> list[KnownRecord]:
        sql = f"SELECT {_HEADER} FROM known WHERE run IN :ids ORDER BY time, id LIMIT 1 BY run, id"
        return [KnownRecord(*row) for row in self._database.rows_among(sql, runs)]

    def blobs(self, records: Sequence[KnownRecord]) -> list[KnownRecord]:
        sql = f"SELECT {_HEADER}, blob FROM known WHERE run IN :runs AND id IN :ids LIMIT 1 BY run, id"
        return [
            KnownRecord(*row)
            for some in slices(records)
            for row in self._database.rows(sql, runs=[r.run for r in some], ids=[r.id for r in some])
        ]

    def runs_in(self, sessions: Collection[str], most: int) -> list[str]:
        sql = f"SELECT run FROM known WHERE session IN :ids ORDER BY time DESC LIMIT {most} BY session"
        return [run for (run,) in self._database.rows_among(sql, sessions)]

    def pages(self) -> Iterator[list[KnownRecord]]:
        sql = (
            f"SELECT {_HEADER}, blob FROM known WHERE run >= :run AND (run > :run OR id > :id) "
            f"ORDER BY run, id LIMIT {_PAGE}"
        )
        last = KnownRecord("", "")
        while page := [KnownRecord(*row) for row in self._database.rows(sql, run=last.run, id=last.id)]:
            yield page
            last = page[-1]

    def drop(self, runs: Collection[str]) -> None:
        if runs:
            self._database.mutate("known", "DELETE WHERE run IN :runs", ({"runs": s} for s in slices(runs)))
            self._database.await_removal(["known"])

    def expire(self, stored_before: datetime) -> None:
        sql = "SELECT run FROM known GROUP BY run HAVING max(time) < :end"
        old = [run for (run,) in self._database.rows(sql, end=to_us(stored_before))]
        logs = read_many_events(self._database, old).values()
        due = [log for log in logs if not (log.arrivals and log.detail == "kept")]
        retired = [
            KnownRecord(
                each.run,
                each.id,
                ("" if is_run_id(each.session) else RETIRED) + each.session.removeprefix(RETIRED),
            )
            for each in self.records([log.run for log in due if log.arrivals and not log.gone])
            if each.session
        ]
        self.drop([log.run for log in due])
        if retired:
            add_records(self._database, retired)

    def add_tasks(self, tasks: Collection[RemaskTask]) -> None:
        change_jobs(self._database, [(_as_job(task), 1) for task in tasks])

    def tasks(self) -> list[RemaskTask]:
        return [
            RemaskTask(job.run, bool(job.number & _WHOLE_SESSION), bool(job.number & _SEALED_TOO), job.time)
            for job in open_jobs(self._database, "job = 'remask'")
        ]

    def finish(self, tasks: Collection[RemaskTask]) -> None:
        sweep(self._database)
        drop_stale_rollups(self._database)
        done, waiting = set(map(_as_job, tasks)), open_jobs(self._database, "job = 'remask'")
        change_jobs(self._database, closing({job: times for job, times in waiting.items() if job in done}))

    def rewrite(self, editors: Mapping[str, SpanEditor]) -> None:
        """Sort each new chunk right after the one it replaces, and delete that last, so a repeat is safe."""
        database = self._database
        replaced: list[tuple[str, str]] = []
        chunks: list[Chunk] = []
        sql = "SELECT run, time, key, spans, mentions FROM chunks WHERE run IN :ids"
        for run, time, key, packed, mentions in database.rows_among(sql, editors):
            if edited := editors[run](msgpack.decode(packed, type=list[Span])):
                spans, added = edited
                # Its spans have been counted towards the run's limit already.
                chunks.append(make_chunk(run, time + 1, spans, [*mentions, *added])._replace(size=1))
                replaced.append((run, key))
        if not (runs := {run for run, _ in replaced}):
            return
        with changing(database, runs) as left:
            add_chunks(database, chunks)
            confirm(database, "chunks", "key", ((chunk.run, chunk.key) for chunk in chunks))
            events = [chunk.event for chunk in chunks]
            add_events(database, events)
            left += reconcile(database, runs, events)
            logs = read_many_events(database, runs, events).values()
            left += [(Job("rows", log.run, log.stored_at, log.revision), 1) for log in logs]
        self._delete("chunks", "has(arrayZip(:runs, :keys), (run, key))", replaced)

    def reseal(self, entries: Sequence[Sealed]) -> None:
        before = to_us(now())
        sql = "SELECT run, id, max(time) FROM vault WHERE run IN :ids GROUP BY run, id"
        times = {row[:2]: row[2] for row in self._database.rows_among(sql, {entry.run for entry in entries})}
        held = [entry for entry in entries if (entry.run, entry.id) in times]
        time = max([before, *times.values()]) + 1  # another server's clock may be ahead
        add_entries(self._database, held, time)
        names = [(entry.run, entry.id) for entry in held]
        self._delete("vault", f"time < {time} AND has(arrayZip(:runs, :keys), (run, id))", names)

    def commented(self, runs: Collection[str]) -> list[Feedback]:
        found = feedback_on(self._database, runs).values()
        return [each for reports in found for each in reports if each.texts]

    def _delete(self, table: str, condition: str, names: list[tuple[str, str]]) -> None:
        each = (
            {"runs": [run for run, _ in some], "keys": [key for _, key in some]} for some in slices(names)
        )
        self._database.mutate(table, f"DELETE WHERE run IN :runs AND {condition}", each)


def _as_job(task: RemaskTask) -> Job:
    return Job(
        "remask", task.run, task.nonce, task.whole_session * _WHOLE_SESSION + task.sealed_too * _SEALED_TOO
    )
