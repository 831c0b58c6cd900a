"""Verifies the audit log's chains, and expires their oldest entries.

Expiry and erasure are recorded before they are done, so a loss that no entry accounts for is tampering.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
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
    """What `Entry.facts` holds for something that was done to the stores."""

    what: str
    by: str | None = None
    span: str | None = None
    erased: list[str] = []  # hashes of the entries whose content was erased
    expired: list[Head] = []  # the last expired entry of every chain that has one


class ChainVerdict(Struct):
    ok: bool
    entries: int
    chains: int
    head: str  # keep it elsewhere: with it, a later check also finds a cut tail or a rewritten chain
    problems: list[str]
    entries_at_fault: list[str] = []  # the numbers of those named in `problems` that are still there


def record_admin_event(log: AuditLog, kind: EntryKind, event: AdminEvent, run: str = "") -> None:
    at, facts = to_us(now()), msgspec.json.encode(event).decode()
    log.append([Entry(id=os.urandom(16).hex(), kind=kind, run=run, at_us=at, entered_us=at, facts=facts)])


def admin_events(log: AuditLog, kind: EntryKind, *runs: str) -> Iterator[AdminEvent]:
    """Yield the events of one kind, newest first, except those that were altered."""
    for chained in filter(is_sound, log.find(AuditQuery(kinds=[kind], runs=runs))):
        with suppress(msgspec.DecodeError):
            yield msgspec.json.decode(chained.entry.facts, type=AdminEvent)


def forgotten_hashes(log: AuditLog) -> set[str]:
    """Return the hashes of the entries whose content `forget` or a correction has erased."""
    events = (*admin_events(log, "forget"), *admin_events(log, "remask"))
    return {erased for event in events for erased in event.erased}


def lost_its_content(chained: ChainEntry) -> bool:
    return not chained.entry.has_content and content_hash(chained.entry) != chained.content_hash


def is_sound(chained: ChainEntry) -> bool:
    """Return whether an entry matches its own hashes. One with no content left may."""
    intact = not chained.entry.has_content or content_hash(chained.entry) == chained.content_hash
    return intact and link_hash(chained) == chained.hash


def expire(log: AuditLog, is_due: Callable[[ChainEntry], bool]) -> int:
    """Delete the start of each chain, up to its first entry that is not due. Return how many went."""
    count, ends = 0, {}
    for head in log.heads():
        if any(map(is_due, log.read(head.chain, 0, 1))):  # nearly always nothing is, which one entry tells
            for chained in takewhile(is_due, walk(log, head.chain)):
                count, ends[chained.chain] = count + 1, chained.head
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
    erased = forgotten_hashes(log)
    entries, heads, problems, at_fault = 0, [], [], []
    for chain in sorted({head.chain for head in (*ends, *earlier)}):
        known = [head for head in (*ends, *earlier) if head.chain == chain and head.seq]
        check = _ChainCheck(expired.get(chain, Head(chain)), known, erased)
        for chained in walk(log, chain):
            check.take(chained)
            entries += 1
        problems += [f"chain {chain}: {problem}" for problem in check.finish()]
        at_fault += check.at_fault
        heads += [check.last] if check.last.seq else []
    return ChainVerdict(not problems, entries, len(heads), _format_head(heads), problems, at_fault)


class _ChainCheck:
    """Checks one chain, entry by entry, against itself and against heads that are known from elsewhere."""

    def __init__(self, start: Head, known: Sequence[Head], erased: set[str]) -> None:
        self.last = self._start = start
        self._known, self._erased = known, erased
        self._problems: list[str] = []
        self.at_fault: list[str] = []
        self._compare_with_known()

    def take(self, chained: ChainEntry) -> None:
        if not is_sound(chained):
            self._blame(chained, f"entry {chained.seq} was edited")
        elif lost_its_content(chained) and chained.hash not in self._erased:
            self._blame(chained, f"the content of entry {chained.seq} was removed")
        if 0 < chained.seq <= self._start.seq:
            return  # its expiry was recorded, and then interrupted
        if chained.seq > self.last.seq + 1:
            self._problems.append(f"{_entries(self.last.seq + 1, chained.seq - 1)} removed")
        elif chained.seq <= self.last.seq:
            self._blame(
                chained, f"entry {chained.seq} exists twice: two copies of a data folder were written to"
            )
        elif chained.previous != self.last.hash:
            self._blame(chained, f"entry {chained.seq} does not follow from the one before it")
        self.last = chained.head
        self._compare_with_known()

    def finish(self) -> list[str]:
        end = max((head.seq for head in self._known), default=0)
        if end > self.last.seq:
            self._problems.append(f"the tail was cut: {_entries(self.last.seq + 1, end)} removed")
        return self._problems

    def _blame(self, chained: ChainEntry, problem: str) -> None:
        self._problems.append(problem)
        self.at_fault.append(chained.number)

    def _compare_with_known(self) -> None:
        if any(
            head.seq == self.last.seq and not self.last.hash.startswith(head.hash) for head in self._known
        ):
            self._problems.append(f"entry {self.last.seq} or one before it was rewritten")


def _entries(first: int, last: int) -> str:
    return f"entry {first} was" if first == last else f"entries {first} to {last} were"


def _expired(log: AuditLog) -> dict[str, Head]:
    heads = [head for event in admin_events(log, "expiry") for head in event.expired]
    return {head.chain: head for head in sorted(heads, key=lambda head: head.seq)}


def _format_head(heads: Iterable[Head]) -> str:
    return ".".join(f"{head.chain}-{head.seq}-{head.hash[:_HEAD_DIGITS]}" for head in heads) or _NO_CHAINS


def _parse_head(text: str) -> list[Head]:
    text = "".join(text.lower().split())
    parts = [] if text == _NO_CHAINS else [_HEAD.fullmatch(part) for part in text.split(".")]
    if not all(parts):
        raise BacktrailError("This is not a valid head. Give all of one that an earlier check printed.")
    return [Head(part[1], int(part[2]), part[3]) for part in parts if part]
