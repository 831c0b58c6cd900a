"""Removes data from traces.db, in transactions short enough for writers to get their turn."""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import datetime

from msgspec import structs

from backtrail.store.batching import slices
from backtrail.store.codec import pack, unpack_counters, unpack_summary
from backtrail.store.fields import SCRUBBED
from backtrail.store.interface import Detail, RetentionRow
from backtrail.store.sqlite.database import Connection, Rows, SQLiteDatabase
from backtrail.store.sqlite.field_index import SHIFT, last_segment, texts_in
from backtrail.store.sqlite.runs import AMONG, RunEditor, editing_runs, pack_ids
from backtrail.trace.counters import quoted_message
from backtrail.trace.records import Summary
from backtrail.trace.run_metrics import RunMetrics
from backtrail.trace.times import from_us, to_us

_SLICE = 250
_MERGE_PAGES = 500
_PERSONAL_FIELDS = ("user", "session", "tags", "symptoms", "documents", "tools", "scores")
_STALE = "(received != digested OR stop = 'running')"

# An entry goes if it belongs to these runs, or lay under their histories and belongs to no run that is held,
# unless an entry that stays builds on it.
_DROP_ENTRIES = f"""
    WITH RECURSIVE
    loose (run, id) AS (
        SELECT run, id FROM vault WHERE run {AMONG}
        UNION SELECT base_run, base_id FROM loose JOIN vault USING (run, id)
        WHERE base_id IS NOT NULL AND NOT EXISTS (SELECT 1 FROM runs WHERE seq = base_run AND runs.vault)
    ),
    needed (run, id) AS (
        SELECT base_run, base_id FROM vault
        WHERE base_run IN (SELECT run FROM loose) AND base_run != run AND (run, id) NOT IN loose
        UNION SELECT base_run, base_id FROM needed JOIN vault USING (run, id) WHERE base_id IS NOT NULL
    )
    DELETE FROM vault WHERE (run, id) IN (SELECT * FROM (SELECT * FROM loose EXCEPT SELECT * FROM needed))
"""


class SQLiteEraser:
    def __init__(self, database: SQLiteDatabase) -> None:
        self._database = database

    def retention_rows(self, stored_before: datetime) -> Iterator[RetentionRow]:
        with self._database.read() as connection:
            sql = "SELECT seq FROM runs INDEXED BY runs_by_detail WHERE detail = 'kept' ORDER BY seq"
            held = [seq for (seq,) in connection.execute(sql)]
        for seqs in slices(held, _SLICE):
            with self._database.read() as connection:
                rows: Rows = connection.execute(
                    "SELECT id, agent, stored_at, iif(replay_of IS NULL, session, NULL), at IS NOT NULL, "
                    f"notable OR {_STALE}, pinned, vault "
                    f"FROM runs WHERE seq {AMONG} AND stored_at < ? AND detail = 'kept' ORDER BY seq",
                    (str(seqs), to_us(stored_before)),
                ).fetchall()
            for run, agent, stored_at, session, *flags in rows:
                is_run, notable, pinned, vault = map(bool, flags)
                yield RetentionRow(
                    run, agent or "", from_us(stored_at), is_run, notable, pinned, "kept", vault, session
                )

    def summaries(self, is_wanted: Callable[[object], bool]) -> Iterator[list[Summary]]:
        with self._database.read() as connection:
            last = last_segment(connection)
        for segment in range(last + 1):
            with self._database.read() as connection:
                if (texts := texts_in(connection, segment, SCRUBBED)) is not None and not is_wanted(texts):
                    continue
                rows: Rows = connection.execute(
                    "SELECT summary FROM runs NOT INDEXED WHERE seq >= ? AND seq < ? AND at IS NOT NULL",
                    (segment << SHIFT, (segment + 1) << SHIFT),
                ).fetchall()
            yield [unpack_summary(summary) for (summary,) in rows]

    def drop_values(self, runs: Sequence[str]) -> None:
        for ids in slices(runs, _SLICE):
            with self._database.write() as connection:
                sql = f"SELECT seq FROM runs WHERE id {AMONG} AND NOT pinned"
                _drop_values(connection, [seq for (seq,) in connection.execute(sql, (pack_ids(ids),))])

    def drop_detail(self, runs: Sequence[str], why: Detail) -> None:
        for ids in slices(runs, _SLICE):
            with editing_runs(self._database) as editor:
                _freeze(editor, ids, why)

    def drop_summaries(self, stored_before: datetime) -> int:
        dropped, cutoff = 0, to_us(stored_before)
        with self._database.read() as connection:
            due = connection.execute("SELECT seq FROM runs WHERE stored_at < ? AND NOT pinned", (cutoff,))
            old = [seq for (seq,) in due]
        for seqs in slices(old, _SLICE):
            with editing_runs(self._database) as editor:
                dropped += _drop_runs(editor, seqs)
        with self._database.write(synced=False) as connection:
            connection.execute(
                "DELETE FROM losses WHERE hour < :cutoff;"
                "DELETE FROM feedback WHERE at < :cutoff AND run NOT IN (SELECT id FROM runs)",
                {"cutoff": cutoff},
            )
        return dropped

    def scrub(self, summaries: Sequence[Summary]) -> None:
        for some in slices(summaries, _SLICE):
            with editing_runs(self._database) as editor:
                for new in some:
                    _scrub(editor, new)

    def scrub_labels(self, labels: Sequence[str], among: Collection[str] | None = None) -> None:
        if not labels:
            return
        with self._database.read() as connection:
            quoted = "SELECT 1 FROM json_each(?) WHERE instr(tally, CAST(value AS BLOB))"
            sql = f"SELECT runs.id FROM runs WHERE EXISTS ({quoted})"
            runs = [
                run
                for (run,) in connection.execute(sql, (pack_ids(list(labels)),))
                if among is None or run in among
            ]
        for some in slices(runs, _SLICE):
            with editing_runs(self._database) as editor:
                for run in some:
                    editor.scrub_counters(run, labels.__contains__)

    def compact(self) -> None:
        # The index only marks a deleted run. Its words go when all segments are merged, which a negative
        # number of pages starts and a positive one continues, until a step changes nothing.
        pages, merging = -_MERGE_PAGES, True
        while merging:
            with self._database.write(synced=False) as connection:
                before = connection.total_changes()
                connection.execute("INSERT INTO search (search, rank) VALUES ('merge', ?)", (pages,))
                pages, merging = _MERGE_PAGES, connection.total_changes() - before > 1
        self._database.compact()


def _scrub(editor: RunEditor, new: Summary) -> None:
    connection = editor.connection
    if not (row := connection.execute("SELECT summary, tally FROM runs WHERE id = ?", (new.id,)).get):
        return
    stored, counters = row
    changes = {name: getattr(new, name) for name in _PERSONAL_FIELDS}
    connection.execute(
        "UPDATE runs SET summary = ?, session = ?, affected = iif(problems IS NULL, NULL, ?) WHERE id = ?",
        (_changed(stored, **changes), new.session, new.user, new.id),
    )
    if new.symptoms != unpack_summary(stored).symptoms:
        messages = set(map(quoted_message, unpack_counters(counters)))
        editor.scrub_counters(new.id, messages.__contains__)


def _freeze(editor: RunEditor, ids: list[str], why: Detail) -> None:
    connection = editor.connection
    unpinned = "" if why == "forgotten" else "AND NOT pinned"
    due = f"FROM runs WHERE id {AMONG} AND +detail = 'kept' {unpinned}"
    # No more spans will count, so a summary must first catch up, and a run still going never ends.
    unsettled = f"SELECT id {due} AND {_STALE}"
    for (run,) in list(connection.execute(unsettled, (pack_ids(ids),))):
        editor.summarise_again(run, silent=True)
    rows: Rows = connection.execute(f"SELECT seq, summary {due}", (pack_ids(ids),)).fetchall()
    _drop_spans(connection, [seq for seq, _ in rows])
    connection.executemany(
        "UPDATE runs SET detail = ?, summary = ?, pinned = 0, process = NULL WHERE seq = ?",
        [(why, _changed(summary, question=None), seq) for seq, summary in rows if summary],
    )
    connection.executemany("DELETE FROM runs WHERE seq = ?", [(seq,) for seq, summary in rows if not summary])


def _drop_runs(editor: RunEditor, seqs: list[int]) -> int:
    connection = editor.connection
    rows: Rows = connection.execute(
        f"DELETE FROM runs WHERE seq {AMONG} AND NOT pinned RETURNING seq, id, at, summary, tally",
        (str(seqs),),
    ).fetchall()
    _drop_spans(connection, [row[0] for row in rows])
    connection.execute(f"DELETE FROM feedback WHERE run {AMONG}", (pack_ids([row[1] for row in rows]),))
    runs = [
        (at, RunMetrics(unpack_summary(summary), unpack_counters(counters)))
        for *_, at, summary, counters in rows
        if summary
    ]
    for at, run in runs:
        editor.rollups.count(at, run, -1)
    return len(runs)


def _drop_spans(connection: Connection, seqs: list[int]) -> None:
    _drop_values(connection, seqs)
    for table, column in (("chunks", "run"), ("unindexed", "run"), ("search", "rowid")):
        connection.execute(f"DELETE FROM {table} WHERE {column} {AMONG}", (str(seqs),))


def _drop_values(connection: Connection, seqs: list[int]) -> None:
    connection.execute(f"UPDATE runs SET vault = 0 WHERE seq {AMONG} AND vault", (str(seqs),))
    connection.execute(_DROP_ENTRIES, (str(seqs),))


def _changed(summary: bytes, **fields: object) -> bytes:
    return pack(structs.replace(unpack_summary(summary), **fields))
