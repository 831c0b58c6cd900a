"""Checking the audit log's chains, and the two ways in which it may lawfully lose something.

Expiry and erasure are entered before they are done, so a loss that no entry accounts for is tampering.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile

import msgspec
from msgspec import Struct

from backtrail.audit.entries import (
    AuditLog,
    AuditQuery,
    ChainEntry,
    Damaged,
    Entry,
    EntryKind,
    Head,
    content_hash,
    link_hash,
    walk,
)
from backtrail.errors import BacktrailError
from backtrail.trace.times import now, to_us

_HEAD_DIGITS = 32
_HEAD = re.compile(rf"([0-9a-f]+)-([0-9]{{1,18}})-([0-9a-f]{{{_HEAD_DIGITS}}})")
_NO_CHAINS = "empty"


class AdminEvent(Struct, omit_defaults=True):
    """The facts of an entry about the stores themselves."""

    what: str
    by: str | None = None
    span: str | None = None
    erased: list[str] = []  # hashes of the links whose content went
    expired: list[Head] = []  # for every chain that ever lost links to age, the last one lost


class ChainVerdict(Struct):
    ok: bool
    entries: int
    chains: int
    head: str  # keep it elsewhere: with it, a later check also finds a cut tail or a rewritten chain
    problems: list[str]


def record_admin_event(log: AuditLog, kind: EntryKind, deed: AdminEvent, run: str = "") -> None:
    at, facts = to_us(now()), msgspec.json.encode(deed).decode()
    log.append([Entry(id=os.urandom(16).hex(), kind=kind, run=run, at_us=at, entered_us=at, facts=facts)])


def admin_events(log: AuditLog, query: AuditQuery) -> Iterator[tuple[Entry, AdminEvent]]:
    """An altered entry vouches for nothing."""
    sound = (link.entry for link in log.find(query) if is_sound(link))
    return ((entry, msgspec.json.decode(entry.facts, type=AdminEvent)) for entry in sound)


def is_sound(link: ChainEntry) -> bool:
    """Whether it matches its own hashes."""
    intact = not link.entry.has_content or content_hash(link.entry) == link.content_hash
    return intact and link_hash(link) == link.hash


def expire(log: AuditLog, is_due: Callable[[ChainEntry], bool]) -> int:
    """Delete the start of each chain, up to its first entry that is not due. Return how many went."""
    count, ends = 0, {}
    for head in log.heads():
        if any(map(is_due, log.read(head.chain, 0, 1))):  # nearly always nothing is, which one entry tells
            for link in takewhile(is_due, walk(log, head.chain)):
                count, ends[link.chain] = count + 1, link.head
    if ends:
        expired = list((_expired(log) | ends).values())
        record_admin_event(log, "expiry", AdminEvent(f"{count} entries expired", expired=expired))
    for end in ends.values():
        log.drop(end.chain, end.seq)
    return count


def verify(log: AuditLog, earlier_head: str | None = None) -> ChainVerdict:
    earlier = _parse_head(earlier_head) if earlier_head is not None else []
    try:
        return _verify(log, earlier)
    except Damaged as damage:
        return ChainVerdict(False, 0, 0, _NO_CHAINS, [str(damage)])


def _verify(log: AuditLog, earlier: list[Head]) -> ChainVerdict:
    ends, expired = log.heads(), _expired(log)
    erased = {link for _, deed in admin_events(log, AuditQuery(kinds=["forget"])) for link in deed.erased}
    entries, heads, problems = 0, [], []
    for chain in sorted({head.chain for head in (*ends, *earlier)}):
        known = [head for head in (*ends, *earlier) if head.chain == chain and head.seq]
        check = _ChainCheck(expired.get(chain, Head(chain)), known, erased)
        for link in walk(log, chain):
            check.take(link)
            entries += 1
        problems += [f"chain {chain}: {problem}" for problem in check.finish()]
        heads += [check.last] if check.last.seq else []
    return ChainVerdict(not problems, entries, len(heads), _format_head(heads), problems)


class _ChainCheck:
    def __init__(self, start: Head, known: Sequence[Head], erased: set[str]) -> None:
        self.last = self._start = start
        self._known, self._erased = known, erased
        self._problems: list[str] = []
        self._compare_with_known()

    def take(self, link: ChainEntry) -> None:
        entry = link.entry
        if not is_sound(link):
            self._problems.append(f"entry {link.seq} was edited")
        elif content_hash(entry) != link.content_hash and link.hash not in self._erased:
            self._problems.append(f"the content of entry {link.seq} was removed")
        if 0 < link.seq <= self._start.seq:
            return  # its expiry was entered, and then cut short
        if link.seq > self.last.seq + 1:
            self._problems.append(f"{_entries(self.last.seq + 1, link.seq - 1)} removed")
        elif link.seq <= self.last.seq:
            self._problems.append(f"entry {link.seq} exists twice: two copies of a data folder wrote on")
        elif link.previous != self.last.hash:
            self._problems.append(f"entry {link.seq} does not follow from the one before it")
        self.last = link.head
        self._compare_with_known()

    def finish(self) -> list[str]:
        end = max((head.seq for head in self._known), default=0)
        if end > self.last.seq:
            self._problems.append(f"the tail was cut: {_entries(self.last.seq + 1, end)} removed")
        return self._problems

    def _compare_with_known(self) -> None:
        if any(
            head.seq == self.last.seq and not self.last.hash.startswith(head.hash) for head in self._known
        ):
            self._problems.append(f"entry {self.last.seq} or one before it was rewritten")


def _entries(first: int, last: int) -> str:
    return f"entry {first} was" if first == last else f"entries {first} to {last} were"


def _expired(log: AuditLog) -> dict[str, Head]:
    heads = [head for _, deed in admin_events(log, AuditQuery(kinds=["expiry"])) for head in deed.expired]
    return {head.chain: head for head in sorted(heads, key=lambda head: head.seq)}


def _format_head(heads: Iterable[Head]) -> str:
    return ".".join(f"{head.chain}-{head.seq}-{head.hash[:_HEAD_DIGITS]}" for head in heads) or _NO_CHAINS


def _parse_head(text: str) -> list[Head]:
    text = "".join(text.lower().split())
    parts = [] if text == _NO_CHAINS else [_HEAD.fullmatch(part) for part in text.split(".")]
    if not all(parts):
        raise BacktrailError("That is no head. Give the whole of one that `backtrail audit verify` printed.")
    return [Head(part[1], int(part[2]), part[3]) for part in parts if part]
