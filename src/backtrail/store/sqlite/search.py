"""The index of words and pseudonyms. It is built when a search needs it, so that no agent pays for it."""

from typing import Any

from backtrail.store.codec import unpack_spans
from backtrail.store.interface import RunQuery
from backtrail.store.sqlite.database import Connection, Rows, SQLiteDatabase
from backtrail.store.sqlite.filters import Filter
from backtrail.store.terms import query_terms, run_terms

_SLICE = 200
_HANDLE_DIGITS = 32
_COMMON = 3000  # with this many matches, walking the runs by time finds a page sooner than sorting them


def index_slice(database: SQLiteDatabase) -> bool:
    """Indexes some waiting runs. True if more may wait."""
    waiting = f"SELECT run FROM unindexed LIMIT {_SLICE}"
    with database.read() as connection:
        if not connection.execute(waiting).fetchall():
            return False
    with database.write(synced=False) as connection:
        runs = connection.execute(waiting).fetchall()
        for run in runs:
            chunks: Rows = connection.execute(
                "SELECT mentions, spans FROM chunks WHERE run = ?", run
            ).fetchall()
            terms = run_terms(unpack_spans(spans for _, spans in chunks))
            terms.update(f"#{mention}" for mentions, _ in chunks for mention in mentions.split())
            connection.execute("REPLACE INTO search (rowid, terms) VALUES (?, ?)", (*run, " ".join(terms)))
        connection.executemany("DELETE FROM unindexed WHERE run = ?", runs)
    return len(runs) == _SLICE


def search_filter(connection: Connection, query: RunQuery) -> Filter:
    words = " AND ".join(map(_quoted, query_terms(query.words or "")))
    either = ([f"({words})"] if words else []) + [_mention(mention) for mention in query.mentions]
    if not either:
        return "0", {}
    values: dict[str, Any] = {"match": " OR ".join(either)}
    matches = "SELECT rowid FROM search WHERE search MATCH :match"
    found = connection.execute(f"SELECT count(*) FROM ({matches} LIMIT {_COMMON})", values).get
    if found == _COMMON and query.limit:
        return f"EXISTS ({matches} AND rowid = runs.seq LIMIT 1)", values
    return f"seq IN ({matches})", values


def _mention(handle: str) -> str:
    """A pasted pseudonym gives only the start of its hash."""
    return _quoted(f"#{handle}") + ("*" if len(handle) < _HANDLE_DIGITS else "")


def _quoted(term: str) -> str:
    return '"' + term.replace('"', '""') + '"'
