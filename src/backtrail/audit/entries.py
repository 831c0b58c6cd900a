"""The audit log's records, and what a store must do with them.

A store only keeps and finds links. Chaining is here; checking is in `audit_chain.py`, and folding entries
into calls in `audit_calls.py`.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, Protocol

import msgspec
from msgspec import Struct

from backtrail.errors import StoreUnavailable

# The SDK enters an `intent` and then its `outcome`. After the fact come a `call` (a tool span), or a model
# turn's `ask` and the `reply` that a later turn saw. The others record what was done to the stores: whole
# values shown to a person (`reveal`) or used by a replay or an eval (`read`), `forget` and `expiry`.
EntryKind = Literal["intent", "outcome", "call", "ask", "reply", "reveal", "read", "forget", "expiry"]
PAGE = 500


class Damaged(StoreUnavailable):
    """The log is there, but no longer what was written."""


class Entry(Struct, kw_only=True):
    id: str  # 32 hex digits; the same fact always gets the same id
    kind: EntryKind
    run: str  # "" where it concerns no one run
    at_us: int  # when it happened, in microseconds since 1970: serves for order and ranges
    entered_us: int  # age counts from here
    facts: str  # JSON that says nothing of a person, and outlives `forget`
    # The content, which `erase` empties:
    line: str = ""  # masked JSON
    sealed: bytes = b""
    terms: list[str] = []  # hashes in hex to find it by, each once, in any order

    @property
    def has_content(self) -> bool:
        return bool(self.line or self.sealed or self.terms)


class Head(Struct, frozen=True):
    """The end of a chain, as of some moment."""

    chain: str
    seq: int = 0
    hash: str = ""


class ChainEntry(Struct):
    """An entry in its chain. It never changes, wherever it is sent, except that its content may be erased."""

    chain: str
    seq: int  # from 1
    previous: str  # the hash of the link before it
    content_hash: str
    hash: str
    entry: Entry

    @property
    def head(self) -> Head:
        return Head(self.chain, self.seq, self.hash)


class AuditQuery(Struct, kw_only=True):
    """Conditions that must all hold. A list that is not empty asks for any of its items, and may be long."""

    runs: Sequence[str] = ()
    kinds: Sequence[EntryKind] = ()
    terms: Sequence[str] = ()
    since_us: int | None = None  # of `at_us`
    until_us: int | None = None  # excluded
    limit: int = 0  # 0 is all


class AuditLog(Protocol):
    """A method that cannot reach its data raises `StoreUnavailable`. Writes are durable on return."""

    def append(self, entries: Sequence[Entry]) -> None:
        """Adds, with `chained`, those whose id is not yet held to a chain that nothing else writes to.
        Should two writers race on one id, both may stay: readers fold them."""

    def receive(self, links: Sequence[ChainEntry]) -> None:
        """Adds links that were chained elsewhere. One whose `hash` is held already is left as it is."""

    def heads(self) -> list[Head]:
        """For each chain, the last link known."""

    def read(self, chain: str, after: int, limit: int) -> list[ChainEntry]:
        """Links with a `seq` above `after`, in order."""

    def find(self, query: AuditQuery) -> list[ChainEntry]:
        """Newest first, by `at_us`."""

    def erase(self, hashes: Sequence[str]) -> None:
        """Empties the content of these links, and makes it leave the disk."""

    def drop(self, chain: str, through: int) -> None:
        """Removes a chain's links up to and including this `seq`, and makes them leave the disk."""


def new_chain() -> Head:
    return Head(os.urandom(6).hex())


def chained(head: Head, entries: Iterable[Entry]) -> list[ChainEntry]:
    """The links that follow `head`. Of entries with one id, only one is taken."""
    links = []
    for entry in {entry.id: entry for entry in entries}.values():
        link = ChainEntry(head.chain, head.seq + 1, head.hash, content_hash(entry), "", entry)
        link.hash = link_hash(link)
        links.append(link)
        head = link.head
    return links


def content_hash(entry: Entry) -> str:
    """Over the ciphertext, so checking needs no key."""
    return _hash(entry.line, entry.sealed, sorted(entry.terms))


def link_hash(link: ChainEntry) -> str:
    entry = link.entry
    place = (link.chain, link.seq, link.previous)
    return _hash(
        *place, entry.id, entry.kind, entry.run, entry.at_us, entry.entered_us, entry.facts, link.content_hash
    )


def walk(log: AuditLog, chain: str, after: int = 0) -> Iterator[ChainEntry]:
    """One chain from a cursor to its end, a page in memory at a time."""
    while page := log.read(chain, after, PAGE):
        yield from page
        after = page[-1].seq


def _hash(*fields: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(fields)).hexdigest()
