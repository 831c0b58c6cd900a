"""Spans, in the chunks in which they arrived, and the index of their words and pseudonyms."""

from binascii import b2a_base64
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

from msgspec import msgpack

from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import RunEvent, RunEvents
from backtrail.store.codec import latest, pack
from backtrail.store.interface import RunQuery
from backtrail.store.terms import query_terms, run_terms
from backtrail.trace.records import Span

_SHOWN_DIGITS = 10  # of a long hash, in its pseudonym
_COMMON = 50_000  # with this many matches, walking the runs by time finds a page sooner than gathering them
_unpack = msgpack.Decoder(list[Span]).decode


class Chunk(NamedTuple):
    run: str
    time: int
    key: str  # a hash of the content, by which a batch that is sent again is known
    size: int
    spans: bytes  # not compressed: the engine does that better, across runs
    mentions: Sequence[str]
    terms: list[str]

    @property
    def event(self) -> RunEvent:
        return RunEvent(self.run, "spans", self.time, self.key, self.size)


def make_chunk(run: str, time: int, spans: list[Span], mentions: Sequence[str]) -> Chunk:
    packed, mentions = pack(spans), sorted(set(mentions))
    key = blake2b(packed + pack(mentions), digest_size=8).hexdigest()
    terms = [*map(_hashed, run_terms(spans)), *map(_mention_term, mentions)]
    return Chunk(run, time, key, len(spans), packed, mentions, sorted(terms))


def add_chunks(database: ClickHouseDatabase, chunks: Iterable[Chunk]) -> None:
    database.insert("chunks", Chunk._fields, chunks)


def held_spans(database: ClickHouseDatabase, run: str) -> list[Span]:
    rows = database.rows(
        "SELECT spans FROM chunks WHERE run = :run AND run NOT IN "
        "(SELECT run FROM facts WHERE run = :run AND kind IN ('frozen', 'gone')) ORDER BY time, key",
        run=run,
    )
    return latest(span for (chunk,) in rows for span in _unpack(chunk))


def read_spans(
    database: ClickHouseDatabase, logs: Sequence[RunEvents]
) -> tuple[dict[str, list[Span]], set[str]]:
    """Of exactly the arrivals in these ledgers. Also gives the runs of which some chunk is missing."""
    sql = "SELECT run, time, key, spans FROM chunks WHERE run IN :ids"
    held = {row[:3]: row[3] for row in database.rows_among(sql, (log.run for log in logs))}
    found, incomplete = {}, set()
    for log in logs:
        wanted = [(event.run, event.time, event.key) for event in log.arrivals if event.size]
        found[log.run] = latest(span for name in wanted if name in held for span in _unpack(held[name]))
        if not all(name in held for name in wanted):
            incomplete.add(log.run)
    return found, incomplete


def read_mentions(database: ClickHouseDatabase, runs: Iterable[str]) -> dict[str, set[str]]:
    mentions = defaultdict(set)
    for run, some in database.rows_among("SELECT run, mentions FROM chunks WHERE run IN :ids", runs):
        mentions[run].update(some)
    return mentions


def stored_arrivals(database: ClickHouseDatabase, runs: Iterable[str]) -> list[RunEvent]:
    rows = database.rows_among("SELECT run, time, key, size FROM chunks WHERE run IN :ids", runs)
    return [RunEvent(run, "spans", time, key, size) for run, time, key, size in rows]


class Search:
    """A query's words may be in different chunks of a run, so the index narrows and `matching` decides."""

    def __init__(self, database: ClickHouseDatabase, query: RunQuery) -> None:
        self._database = database
        self._words = [_hashed(word) for word in query_terms(query.words or "")]
        self._mentions = list(query.mentions)

    def narrowing(self) -> tuple[str, dict[str, Any]] | None:
        """A condition on `run` that all matches meet, unless there are many."""
        if any(len(mention) < _SHOWN_DIGITS for mention in self._mentions):
            return None
        terms = list(map(_mention_term, self._mentions))
        if self._words:
            # A few words are enough to find a rare one, however long the text.
            count, rarest = min((self._count(word), word) for word in sorted(self._words)[:8])
            if count == _COMMON:
                return None
            terms.append(rarest)
        found = "run IN (SELECT run FROM chunks WHERE hasAnyTokens(terms, :terms))"
        return (found, {"terms": terms}) if terms else ("0", {})

    def matching(self, runs: Iterable[str]) -> set[str]:
        rows = self._database.rows_among(
            "SELECT run FROM chunks WHERE run IN :ids GROUP BY run HAVING "
            "notEmpty(:words) AND hasAll(groupUniqArrayArray(arrayIntersect(terms, :words)), :words) "
            "OR max(arrayExists(held -> arrayExists(start -> startsWith(held, start), :starts), mentions))",
            runs,
            words=self._words,
            starts=self._mentions,
        )
        return {run for (run,) in rows}

    def _count(self, term: str) -> int:
        sql = f"SELECT count() FROM (SELECT 1 FROM chunks WHERE hasAnyTokens(terms, :terms) LIMIT {_COMMON})"
        return int(self._database.rows(sql, terms=[term])[0][0])


@lru_cache(maxsize=20_000)
def _hashed(word: str) -> str:
    """What someone searches for may be a raw value, which must not reach the server or its log readable."""
    return b2a_base64(blake2b(word.encode(errors="replace"), digest_size=6).digest(), newline=False).decode()


def _mention_term(handle: str) -> str:
    return f"#{handle[:_SHOWN_DIGITS]}"
