"""Keeps known values in traces.db, and rewrites spans and vault entries in place."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime

from backtrail.store.codec import pack_spans, unpack_chunk, unpack_feedback
from backtrail.store.interface import KnownRecord, RemaskTask, Sealed, SpanEditor
from backtrail.store.known import RETIRED
from backtrail.store.sqlite.database import Connection, Rows, SQLiteDatabase
from backtrail.store.sqlite.mentions import mentions_text, pack_mentions
from backtrail.store.sqlite.runs import AMONG, SEQ_OF_RUN, editing_runs, pack_ids
from backtrail.trace.records import Feedback
from backtrail.trace.times import now, to_us

_PAGE = 500
_HEADER = "run, id, session, holds"


def add_records(connection: Connection, records: Sequence[KnownRecord], at: datetime) -> None:
    stored_at = to_us(at)
    connection.executemany(
        f"INSERT OR IGNORE INTO known ({_HEADER}, blob, stored_at) VALUES (?, ?, ?, ?, ?, ?)",
        [(each.run, each.id, each.session, each.holds, each.blob, stored_at) for each in records],
    )


class KnownTables:
    """Reads and writes the tables `known` and `remask_tasks`, which an outbox has too."""

    def __init__(self, database: SQLiteDatabase) -> None:
        self._database = database

    def records(self, runs: Collection[str]) -> list[KnownRecord]:
        sql = f"SELECT {_HEADER} FROM known WHERE run {AMONG} ORDER BY +rowid"
        return [KnownRecord(*row) for row in self._rows(sql, [(pack_ids(list(runs)),)])] if runs else []

    def blobs(self, records: Sequence[KnownRecord]) -> list[KnownRecord]:
        sql = f"SELECT {_HEADER}, blob FROM known WHERE run = ? AND id = ?"
        return [KnownRecord(*row) for row in self._rows(sql, [(each.run, each.id) for each in records])]

    def runs_in(self, sessions: Collection[str], most: int) -> list[str]:
        sql = "SELECT run FROM known WHERE session = ? AND session != '' ORDER BY rowid DESC LIMIT ?"
        return [run for (run,) in self._rows(sql, [(session, most) for session in sessions])]

    def add_tasks(self, tasks: Collection[RemaskTask]) -> None:
        rows = [(task.run, task.whole_session, task.sealed_too, task.nonce) for task in tasks]
        with self._database.write() as connection:
            connection.executemany("INSERT OR IGNORE INTO remask_tasks VALUES (?, ?, ?, ?)", rows)

    def tasks(self) -> list[RemaskTask]:
        rows = self._rows("SELECT run, whole_session, sealed_too, nonce FROM remask_tasks", [()])
        return [RemaskTask(run, bool(session), bool(sealed), nonce) for run, session, sealed, nonce in rows]

    def finish(self, tasks: Collection[RemaskTask]) -> None:
        self._database.truncate_log()  # `secure_delete` has cleared the file itself
        with self._database.write(synced=False) as connection:
            sql = "DELETE FROM remask_tasks WHERE run = ? AND nonce = ?"
            connection.executemany(sql, [(task.run, task.nonce) for task in tasks])

    def _rows(self, sql: str, values: Rows) -> Rows:
        with self._database.read() as connection:
            return connection.executemany(sql, values).fetchall()


class SQLiteKnown(KnownTables):
    def pages(self) -> Iterator[list[KnownRecord]]:
        sql, last = (
            f"SELECT rowid, {_HEADER}, blob FROM known WHERE rowid > ? ORDER BY rowid LIMIT {_PAGE}",
            0,
        )
        while rows := self._rows(sql, [(last,)]):
            yield [KnownRecord(*row[1:]) for row in rows]
            last = rows[-1][0]

    def drop(self, runs: Collection[str]) -> None:
        with self._database.write() as connection:
            connection.execute(f"DELETE FROM known WHERE run {AMONG}", (pack_ids(list(runs)),))

    def expire(self, stored_before: datetime) -> None:
        old = (
            "SELECT rowid FROM known WHERE stored_at < :before AND NOT EXISTS "
            "(SELECT 1 FROM runs WHERE runs.id = known.run AND +detail = 'kept')"
        )
        is_linked = "session != '' AND EXISTS (SELECT 1 FROM runs WHERE runs.id = known.run)"
        retire = (  # a longer name is that of a calling run, and stays as it is
            "UPDATE known SET holds = 'nothing', blob = x'', stored_at = max(:before, :now), "
            f"session = iif(length(session) = 32, '', '{RETIRED}') || ltrim(session, '{RETIRED}') "
            f"WHERE rowid IN ({old} AND {is_linked}"
        )
        times = {"before": to_us(stored_before), "now": to_us(now())}
        for start in (retire, f"DELETE FROM known WHERE rowid IN ({old}"):
            more = True
            while more:  # in short transactions, so that writers get their turn
                with self._database.write(synced=False) as connection:
                    connection.execute(f"{start} LIMIT {_PAGE})", times)
                    more = connection.changes() == _PAGE

    def rewrite(self, editors: Mapping[str, SpanEditor]) -> None:
        sql = f"SELECT rowid, run, mentions, spans FROM chunks WHERE run = {SEQ_OF_RUN}"
        for run, edit in editors.items():
            # Look first without the write lock. Most runs do not change, and the editor caches its work.
            if not any(edit(unpack_chunk(row[-1])) for row in self._rows(sql, [(run,)])):
                continue
            with editing_runs(self._database) as editor:
                chunks: Rows = editor.connection.execute(sql, (run,)).fetchall()
                for rowid, seq, mentions, chunk in chunks:
                    if edited := edit(unpack_chunk(chunk)):
                        spans, added = edited
                        mentions = pack_mentions(added.union(mentions_text(mentions).split()))
                        editor.connection.execute(
                            "UPDATE chunks SET mentions = ?, spans = ? WHERE rowid = ?;"
                            "INSERT OR IGNORE INTO unindexed VALUES (?)",
                            (mentions, pack_spans(spans), rowid, seq),
                        )
                editor.summarise_again(run)

    def reseal(self, entries: Sequence[Sealed]) -> None:
        with self._database.write() as connection:
            sql = f"UPDATE vault SET blob = ? WHERE run = {SEQ_OF_RUN} AND id = ?"
            connection.executemany(sql, [(entry.blob, entry.run, entry.id) for entry in entries])

    def commented(self, runs: Collection[str]) -> list[Feedback]:
        rows = self._rows(f"SELECT record FROM feedback WHERE run {AMONG}", [(pack_ids(list(runs)),)])
        reports = (unpack_feedback(record) for (record,) in rows)
        return [report for report in reports if report.texts]
