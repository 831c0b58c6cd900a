"""Defines the audit log's records, how they are chained, and what a store must do with them.

A store only keeps and finds entries. `chain.py` checks them, and `calls.py` reads them as calls.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Literal, Protocol

import msgspec
from msgspec import Struct

from backtrail.errors import StoreUnavailable
from backtrail.trace.records import Effect, Status

# The SDK records an `intent` and then its `outcome`. Traces from elsewhere give a `call` (a tool span), or a
# model turn's `ask` and the `reply` that a later turn saw. The others record what was done to the stores:
# whole values shown to a person (`reveal`) or used by a replay or an eval (`read`), `forget`, `expiry`, and
# `remask`: see `corrections.py`.
EntryKind = Literal[
    "intent", "outcome", "call", "ask", "reply", "reveal", "read", "forget", "expiry", "remask", "pin"
]
CALL_KINDS: tuple[EntryKind, ...] = ("intent", "outcome", "call", "ask", "reply")
PAGE = 500


class Damaged(StoreUnavailable):
    """The log's file or table is corrupt."""


class Entry(Struct, kw_only=True):
    """One fact in the audit log."""

    id: str  # 32 hex digits; the same fact always gets the same id
    kind: EntryKind
    run: str  # "" where it concerns no one run
    at_us: int  # when it happened, in microseconds since 1970: serves for order and ranges
    entered_us: int  # age counts from here
    facts: str  # JSON with no personal data, which outlives `forget`
    # The content, which `erase` empties:
    line: str = ""  # masked JSON
    sealed: bytes = b""
    terms: list[str] = []  # hashes in hex to find it by, each once, in any order

    @property
    def has_content(self) -> bool:
        return bool(self.line or self.sealed or self.terms)


class CallMetadata(Struct, kw_only=True, omit_defaults=True):
    """What `Entry.facts` holds for a call."""

    tool: str
    effect: Effect | None = None
    key: str | None = None
    status: Status = "open"
    agent: str | None = None
    call_id: str | None = None
    input_hash: str | None = None
    index: int = 0  # of an ask or reply in its turn
    # The rest describes the span that reported the call: the tool's own, or a model turn's.
    span: str
    parent: str | None = None
    started_at: datetime | None = None
    duration_s: float | None = None
    order: int = 0
    instrumentation: str = msgspec.field(default="decorator", name="via")
    response_id: str | None = None


class AuditLine(Struct, kw_only=True, omit_defaults=True):
    """What `Entry.line` holds for a call: masked previews."""

    user: str | None = None
    input: str | None = None
    output: str | None = None


class Head(Struct, frozen=True):
    """Names the last entry of a chain at some moment."""

    chain: str
    seq: int = 0
    hash: str = ""


class ChainEntry(Struct):
    """An entry in its chain. It never changes, wherever it is sent, except that its content may be erased."""

    chain: str
    seq: int  # from 1
    previous: str  # the hash of the entry before it
    content_hash: str
    hash: str
    entry: Entry

    @property
    def head(self) -> Head:
        return Head(self.chain, self.seq, self.hash)

    @property
    def number(self) -> str:
        """The entry's place in the log, as `CHAIN-SEQ`."""
        return f"{self.chain}-{self.seq}"


class AuditQuery(Struct, kw_only=True):
    """Conditions that must all hold. A list that is not empty matches any of its items, and may be long."""

    runs: Sequence[str] = ()
    run_prefix: str | None = None
    kinds: Sequence[EntryKind] = ()
    terms: Sequence[str] = ()
    since_us: int | None = None  # of `at_us`
    until_us: int | None = None  # excluded
    limit: int = 0  # 0 is all


class AuditLog(Protocol):
    """Stores audit entries. Writes are durable on return, and failures raise `StoreUnavailable`."""

    def append(self, entries: Sequence[Entry]) -> None:
        """Add the entries whose id is new to a chain that nothing else writes to.

        If two writers race on one id, both entries may stay, and readers merge them.
        """

    def receive(self, links: Sequence[ChainEntry]) -> None:
        """Add entries that were chained elsewhere, ignoring any whose `hash` is already stored."""

    def heads(self) -> list[Head]:
        """Return the last known entry of each chain."""

    def read(self, chain: str, after: int, limit: int) -> list[ChainEntry]:
        """Return a chain's entries with a `seq` above `after`, in order."""

    def find(self, query: AuditQuery) -> list[ChainEntry]:
        """Return the matching entries, newest first by `at_us`."""

    def erase(self, hashes: Sequence[str]) -> None:
        """Empty the content of these entries, and overwrite it on disk."""

    def drop(self, chain: str, through: int) -> None:
        """Delete a chain's entries up to and including this `seq`, and overwrite them on disk."""


def new_chain() -> Head:
    return Head(os.urandom(6).hex())


def chained(head: Head, entries: Iterable[Entry]) -> list[ChainEntry]:
    """Chain entries on to `head`. Of several entries with the same id, only one is taken."""
    links = []
    for entry in {entry.id: entry for entry in entries}.values():
        link = ChainEntry(head.chain, head.seq + 1, head.hash, content_hash(entry), "", entry)
        link.hash = link_hash(link)
        links.append(link)
        head = link.head
    return links


def content_hash(entry: Entry) -> str:
    """Hash the content as it is stored, so that checking it needs no key."""
    return _hash(entry.line, entry.sealed, sorted(entry.terms))


def link_hash(link: ChainEntry) -> str:
    entry = link.entry
    place = (link.chain, link.seq, link.previous)
    return _hash(
        *place, entry.id, entry.kind, entry.run, entry.at_us, entry.entered_us, entry.facts, link.content_hash
    )


def walk(log: AuditLog, chain: str, after: int = 0) -> Iterator[ChainEntry]:
    """Yield a chain's entries after a `seq`, holding one page in memory at a time."""
    while page := log.read(chain, after, PAGE):
        yield from page
        after = page[-1].seq


def _hash(*fields: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(fields)).hexdigest()
