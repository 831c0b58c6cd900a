"""Write calls, folded from the audit entries that tell of them, in whatever order and however often."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import count
from typing import Literal

import msgspec
from msgspec import Struct, structs

from backtrail.errors import BacktrailError
from backtrail.store.audit import AuditLog, AuditQuery, Entry, EntryKind, Link
from backtrail.trace.records import Effect
from backtrail.trace.times import from_us

Outcome = Literal["unknown", "ok", "error", "rejected", "cancelled"]
CALL_KINDS: tuple[EntryKind, ...] = ("intent", "outcome", "call", "ask", "reply")


class Facts(Struct, kw_only=True, omit_defaults=True):
    """`Entry.facts` of a call."""

    span: str
    tool: str
    effect: Effect | None = None
    key: str | None = None
    outcome: Outcome = "unknown"
    agent: str | None = None
    call_id: str | None = None
    input_hash: str | None = None
    order: tuple[int, int] = (0, 0)  # of the span in its source, and of the ask or reply in the span


class Line(Struct, kw_only=True, omit_defaults=True):
    """`Entry.line` of a call: masked previews."""

    user: str | None = None
    input: str | None = None
    output: str | None = None


class Call(Struct, kw_only=True):
    run: str
    span: str
    tool: str
    key: str | None
    outcome: Outcome
    at: datetime
    effect: Effect | None
    after_the_fact: bool
    agent: str | None
    user: str | None
    input: str | None
    output: str | None
    erased: bool  # by `forget --audit`


class _Part(Struct):
    entry: Entry
    facts: Facts
    line: Line


class Account(Struct):
    """A call, with the entries that it was folded from."""

    call: Call
    entries: list[Entry]


def accounts(log: AuditLog, query: AuditQuery, tool: str | None = None) -> list[Account]:
    """The calls of which some entry meets the query, newest first."""
    # A call has several entries and `tool` is no condition of a store, so ask for more until enough are in.
    for attempt in count(1):
        limit = query.limit * 4**attempt
        found = log.find(structs.replace(query, kinds=CALL_KINDS, limit=limit))
        runs, ids = list({link.entry.run for link in found}), {link.entry.id for link in found}
        related = log.find(AuditQuery(runs=runs, kinds=CALL_KINDS)) if runs else []
        met = [
            account
            for account in fold(related)
            if tool in (None, account.call.tool) and any(entry.id in ids for entry in account.entries)
        ]
        if not limit or len(found) < limit or len(met) >= query.limit:
            break
    return met[: query.limit or None]


def fold(links: Iterable[Link]) -> list[Account]:
    """Newest first."""
    runs: dict[str, list[_Part]] = defaultdict(list)
    for entry in {link.entry.id: link.entry for link in links}.values():
        runs[entry.run].append(_part(entry))
    calls = [call for parts in runs.values() for call in _calls_of_run(sorted(parts, key=_place))]
    return [_account(parts) for parts in sorted(calls, key=lambda parts: _place(parts[0]), reverse=True)]


def _part(entry: Entry) -> _Part:
    try:
        facts = msgspec.json.decode(entry.facts, type=Facts)
        return _Part(entry, facts, msgspec.json.decode(entry.line or "{}", type=Line))
    except msgspec.DecodeError as error:
        raise BacktrailError("An audit entry is damaged: `backtrail audit verify` says which.") from error


def _place(part: _Part) -> tuple[int, tuple[int, int]]:
    return part.entry.at_us, part.facts.order


def _calls_of_run(parts: list[_Part]) -> Iterator[list[_Part]]:
    """Each call's parts, the most trusted first: the tool's own span, then what the model asked and saw."""
    spans: dict[str, list[_Part]] = defaultdict(list)
    for part in parts:
        if part.entry.kind not in ("ask", "reply"):
            spans[part.facts.span].append(part)
    made = [sorted(call, key=lambda part: part.entry.kind == "intent") for call in spans.values()]
    asked = _with_replies([part for part in parts if part.entry.kind in ("ask", "reply")])
    yield from _paired(made, asked)


def _with_replies(parts: list[_Part]) -> list[list[_Part]]:
    """Call ids get reused, so a reply goes to the latest turn that asked, and there to the first ask."""
    calls: list[list[_Part]] = []
    waiting: dict[tuple[str, str | None], deque[list[_Part]]] = defaultdict(deque)
    for part in parts:
        asks = waiting[part.facts.tool, part.facts.call_id]
        if part.entry.kind == "ask":
            if asks and _turn(asks[0][0]) != _turn(part):
                asks.clear()
            calls.append([part])
            asks.append(calls[-1])
        elif asks:
            asks.popleft().append(part)
    return calls


def _turn(part: _Part) -> tuple[int, int]:
    return part.entry.at_us, part.facts.order[0]


def _paired(made: list[list[_Part]], asked: list[list[_Part]]) -> list[list[_Part]]:
    """An ask and the tool span that carried it out are one call. The surest likeness pairs first."""
    unpaired = made
    for fields in (("call_id", "input_hash"), ("call_id",), ("input_hash",), ()):
        alike: dict[tuple[str | None, ...], deque[list[_Part]]] = defaultdict(deque)
        for call in unpaired:
            alike[_likeness(call, fields)].append(call)
        left = []
        for ask in asked:
            likeness = _likeness(ask, fields)
            calls = alike[likeness]
            if calls and None not in likeness and not _ids_differ(calls[0], ask):
                calls.popleft().extend(ask)
            else:
                left.append(ask)
        asked, unpaired = left, [call for call in unpaired if call[-1].entry.kind not in ("ask", "reply")]
    return made + asked


def _likeness(call: list[_Part], fields: tuple[str, ...]) -> tuple[str | None, ...]:
    return (call[0].facts.tool, *(getattr(call[0].facts, field) for field in fields))


def _ids_differ(call: list[_Part], ask: list[_Part]) -> bool:
    return len({call[0].facts.call_id, ask[0].facts.call_id} - {None}) > 1


def _account(parts: list[_Part]) -> Account:
    first, facts, lines = parts[0], [part.facts for part in parts], [part.line for part in parts]
    known: list[Outcome] = [fact.outcome for fact in facts if fact.outcome != "unknown"]
    call = Call(
        run=first.entry.run,
        span=first.facts.span,
        tool=first.facts.tool,
        key=_first(fact.key for fact in facts),
        outcome=known[0] if known else "unknown",
        at=from_us(first.entry.at_us),
        effect=first.facts.effect,
        after_the_fact=first.entry.kind not in ("intent", "outcome"),
        agent=_first(fact.agent for fact in facts),
        user=_first(line.user for line in lines),
        input=_first(line.input for line in lines),
        output=_first(line.output for line in lines),
        erased=not first.entry.has_content,
    )
    return Account(call, [part.entry for part in parts])


def _first(texts: Iterable[str | None]) -> str | None:
    return next(filter(None, texts), None)
