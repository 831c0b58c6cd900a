"""Shows the outbox by run, so that what one process of a host finds is masked in what the others queued.

Its file, known.db, holds copies and an index. Removing it loses nothing that the server needs.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from backtrail.remote.queue import OutboxQueue
from backtrail.remote.wire import unpack_batch
from backtrail.store.interface import Batch, KnownRecord, RunPart, Sealed, SpanEditor
from backtrail.store.sqlite.database import SQLiteDatabase
from backtrail.store.sqlite.known import KnownTables, add_records
from backtrail.store.sqlite.runs import AMONG, pack_ids
from backtrail.trace.records import Feedback
from backtrail.trace.times import now, to_us

# Records outlast their batches, because a session may go on just as the server goes down.
_KEPT_FOR, _MOST_KEPT = timedelta(hours=1), 50_000
_UNPACKED_CHUNKS = 4

_SCHEMA = """
CREATE TABLE known (
    run TEXT NOT NULL, id TEXT NOT NULL, session TEXT NOT NULL, holds TEXT NOT NULL,
    stored_at INTEGER NOT NULL, blob BLOB NOT NULL, UNIQUE (run, id)
);
CREATE INDEX known_by_session ON known (session) WHERE session != '';
CREATE TABLE remask_tasks (
    run TEXT, whole_session INTEGER, sealed_too INTEGER, nonce INTEGER, PRIMARY KEY (run, nonce)
) WITHOUT ROWID;
CREATE TABLE queued (run TEXT, chunk INTEGER, PRIMARY KEY (run, chunk)) WITHOUT ROWID;
"""


class QueuedRuns(KnownTables):
    def __init__(self, folder: Path, queue: OutboxQueue) -> None:
        super().__init__(SQLiteDatabase(folder / "known.db", [_SCHEMA]))
        self._queue = queue
        self._unpack = lru_cache(_UNPACKED_CHUNKS)(unpack_batch)

    def add(
        self, records: Sequence[KnownRecord], runs: Collection[str] = (), chunks: range = range(0)
    ) -> None:
        """Keep these records, and note that these runs wait in these chunks."""
        with self._database.write(synced=False) as connection:
            add_records(connection, records, now())
            rows = [(run, chunk) for run in runs for chunk in chunks]
            connection.executemany("INSERT OR IGNORE INTO queued VALUES (?, ?)", rows)

    def parts(self, run: str) -> list[RunPart]:
        return [part for batch in self._batches([run]) for part in batch.runs if part.id == run]

    def commented(self, runs: Collection[str]) -> list[Feedback]:
        reports = (report for batch in self._batches(runs) for report in batch.feedback)
        return [report for report in reports if report.run in runs and report.texts]

    def rewrite(self, editors: Mapping[str, SpanEditor]) -> None:
        def edit(part: RunPart) -> RunPart:
            if not (part.id in editors and (edited := editors[part.id](part.spans))):
                return part
            return replace(part, spans=edited[0], mentions=sorted(edited[1].union(part.mentions)))

        self._edit(editors, lambda batch: replace(batch, runs=list(map(edit, batch.runs))))

    def reseal(self, entries: Sequence[Sealed]) -> None:
        by_id = {(entry.run, entry.id): entry for entry in entries}

        def edit(part: RunPart) -> RunPart:
            return replace(part, sealed=[by_id.get((entry.run, entry.id), entry) for entry in part.sealed])

        runs = {entry.run for entry in entries}
        self._edit(runs, lambda batch: replace(batch, runs=list(map(edit, batch.runs))))

    def replace_reports(self, reports: Sequence[Feedback]) -> None:
        by_id = {report.id: report for report in reports}

        def edit(batch: Batch) -> Batch:
            return replace(batch, feedback=[by_id.get(report.id, report) for report in batch.feedback])

        self._edit({report.run for report in reports}, edit)

    def tidy(self, *, kept_for: timedelta = _KEPT_FOR) -> None:
        """Forget the chunks that were sent, and the old records of runs that no longer wait."""
        first = self._queue.first_id()
        with self._database.write(synced=False) as connection:
            connection.execute(
                "DELETE FROM queued WHERE chunk < ?;"
                "DELETE FROM known WHERE (stored_at <= ? OR rowid <= (SELECT max(rowid) FROM known) - ?)"
                " AND run NOT IN (SELECT run FROM queued)",
                (first, to_us(now() - kept_for), _MOST_KEPT),
            )
            dropped = connection.changes()
        if dropped:
            self._database.compact()

    def close(self) -> None:
        self._database.close()

    def _chunks(self, runs: Collection[str]) -> list[int]:
        sql = f"SELECT DISTINCT chunk FROM queued WHERE run {AMONG} ORDER BY chunk"
        return [chunk for (chunk,) in self._rows(sql, [(pack_ids(list(runs)),)])]

    def _batches(self, runs: Collection[str]) -> Iterator[Batch]:
        return map(self._unpack, self._queue.frames(self._chunks(runs)))

    def _edit(self, runs: Collection[str], edit: Callable[[Batch], Batch]) -> None:
        self._queue.edit(self._chunks(runs), edit)
        self._unpack.cache_clear()
