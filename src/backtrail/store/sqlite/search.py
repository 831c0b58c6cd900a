"""Indexes words and keyed hashes. It does so when a search needs it, so that no agent waits for it."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from backtrail.store.batching import slices
from backtrail.store.codec import unpack_chunk
from backtrail.store.query import MENTION_DIGITS, SearchFilter
from backtrail.store.sqlite.database import Connection, SQLiteDatabase
from backtrail.store.sqlite.mentions import StoredMentions, mentions_text
from backtrail.store.sqlite.runs import AMONG
from backtrail.store.words import query_words, run_words, word_hash
from backtrail.trace.values import encode

_Chunks = tuple[tuple[StoredMentions, bytes], ...]  # the mentions and the packed spans of each

_SLICE = 200
# Indexing a run takes about 200 bytes of memory a term, so a run with more mentions is scanned instead.
_MAX_MENTION_CHARS = 4 * 2**20
_SCAN_TERM = "scanned"


def index_between(database: SQLiteDatabase, since: float, until: float) -> None:
    """Index the waiting runs of a time range. After an upgrade or a large import, all runs are waiting."""
    with database.read() as connection:
        sql = "SELECT run FROM unindexed CROSS JOIN runs ON seq = run WHERE at BETWEEN ? AND ?"
        waiting = [run for (run,) in connection.execute(sql, (since, until))]
    for some in slices(waiting, _SLICE):
        _index(database, some)


def index_slice(database: SQLiteDatabase) -> bool:
    """Index some of the waiting runs. Return whether more may be waiting."""
    with database.read() as connection:
        waiting = [run for (run,) in connection.execute(f"SELECT run FROM unindexed LIMIT {_SLICE}")]
    if waiting:
        _index(database, waiting)
    return len(waiting) == _SLICE


def _index(database: SQLiteDatabase, seqs: list[int]) -> None:
    """Find the terms before taking the write lock, so that uploads do not wait for that."""
    with database.read() as connection:
        found = {seq: (hash(chunks), _terms(chunks)) for seq, chunks in _waiting_chunks(connection, seqs)}
    with database.write(synced=False) as connection:
        terms = {}
        for seq, chunks in _waiting_chunks(connection, seqs):
            version, known = found.get(seq, (None, ""))
            terms[seq] = known if version == hash(chunks) else _terms(chunks)
        # One statement, because FTS5 writes a segment after each and must then merge them all.
        connection.execute(
            "REPLACE INTO search (rowid, terms) SELECT CAST(key AS INTEGER), value FROM json_each(?);"
            f"DELETE FROM unindexed WHERE run {AMONG}",
            (encode(terms).decode(), str(seqs)),
        )


def _waiting_chunks(connection: Connection, seqs: list[int]) -> Iterator[tuple[int, _Chunks]]:
    """Yield the mentions and spans of those runs that are still waiting."""
    rows: Any = connection.execute(
        f"SELECT run, mentions, spans FROM unindexed JOIN chunks USING (run) WHERE run {AMONG} ORDER BY run",
        (str(seqs),),
    )
    for seq, own in groupby(rows, itemgetter(0)):
        yield seq, tuple(row[1:] for row in own)


def _terms(chunks: _Chunks) -> str:
    found: set[str] = set()
    for _, spans in chunks:
        found |= run_words(unpack_chunk(spans))
    words = map(bytes.hex, map(word_hash, found))
    mentions = " ".join(mentions_text(stored) for stored, _ in chunks)
    if len(mentions) > _MAX_MENTION_CHARS:
        return " ".join([*words, _SCAN_TERM])
    return " ".join([*words, *[f"#{handle[:MENTION_DIGITS]}" for handle in mentions.split()]])


def matching_runs(connection: Connection, search: SearchFilter, first: int, last: int) -> str:
    """Return the `seq` of the runs that match, at least from `first` to `last`, joined by commas."""
    words = " AND ".join(word_hash(word).hex() for word in query_words(search.words))
    either = ([f"({words})"] if words else []) + list(map(_mention, search.mentions))
    found: str | None = connection.execute(
        "SELECT group_concat(seq) FROM ("
        "SELECT rowid AS seq FROM search WHERE search MATCH :match AND rowid BETWEEN :first AND :last "
        "UNION ALL SELECT seq FROM runs WHERE id >= :id AND id < :id || 'g')",
        {"match": " OR ".join(either) or '""', "first": first, "last": last, "id": search.id_prefix},
    ).get
    scanned = _scan_large_runs(connection, search.mentions, first, last) if search.mentions else ()
    return ",".join(filter(None, [found, *map(str, scanned)]))


def _scan_large_runs(connection: Connection, handles: Sequence[str], first: int, last: int) -> Iterator[int]:
    """Yield those of the runs with too many mentions to index that have one of these."""
    rows: Any = connection.execute(
        "SELECT run, mentions FROM search JOIN chunks ON run = search.rowid "
        f"WHERE search MATCH '{_SCAN_TERM}' AND search.rowid BETWEEN ? AND ?",
        (first, last),
    )
    for seq, stored in rows:
        text = f" {mentions_text(stored)}"
        if any(f" {handle[:MENTION_DIGITS]}" in text for handle in handles):
            yield seq


def _mention(handle: str) -> str:
    """Return the term for a hash. A pasted pseudonym gives only the start of one."""
    return f'"#{handle[:MENTION_DIGITS]}"' + ("*" if len(handle) < MENTION_DIGITS else "")
