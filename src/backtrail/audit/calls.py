"""Write calls, folded from the audit entries that tell of them, in whatever order and however often.

An entry holds a sketch of its span. The code that builds a run's tree then ties asks to tool spans and
replies and merges duplicates, so the audit log counts calls as the trace does, long after the trace is gone.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import count
from typing import Literal

import msgspec
from msgspec import Struct, structs

from backtrail.audit.entries import AuditLog, AuditQuery, ChainEntry, Entry, EntryKind
from backtrail.errors import BacktrailError
from backtrail.trace.records import Effect, Rejection, Span, Status, ToolCall, ToolResult, Value
from backtrail.trace.times import from_us
from backtrail.trace.tree import build_tree
from backtrail.trace.turns import rebuilt_id

Outcome = Literal["unknown", "ok", "error", "rejected", "cancelled"]
CALL_KINDS: tuple[EntryKind, ...] = ("intent", "outcome", "call", "ask", "reply")


class CallMetadata(Struct, kw_only=True, omit_defaults=True):
    """`Entry.facts` of a call."""

    tool: str
    effect: Effect | None = None
    key: str | None = None
    status: Status = "open"
    agent: str | None = None
    call_id: str | None = None
    input_hash: str | None = None
    index: int = 0  # of an ask or reply in its turn
    # Of the span that tells of the call: the tool's, or a turn's.
    span: str
    parent: str | None = None
    started_at: datetime | None = None
    duration_s: float | None = None
    order: int = 0
    instrumentation: str = msgspec.field(default="decorator", name="via")
    response_id: str | None = None


class AuditLine(Struct, kw_only=True, omit_defaults=True):
    """`Entry.line` of a call: masked previews."""

    user: str | None = None
    input: str | None = None
    output: str | None = None


class AuditedCall(Struct, kw_only=True):
    run: str | None
    span: str | None
    tool: str
    key: str | None = None
    outcome: Outcome
    at: datetime
    effect: Effect | None = None
    after_the_fact: bool = False
    agent: str | None = None
    user: str | None = None
    input: str | None = None
    output: str | None = None
    erased: bool = False  # by `forget --audit`


class CallEntries(Struct):
    """A call, with the entries that it was folded from, the most telling first."""

    call: AuditedCall
    entries: list[Entry]


class _CallPart(Struct):
    entry: Entry
    facts: CallMetadata
    line: AuditLine


def accounts(log: AuditLog, query: AuditQuery, tool: str | None = None) -> list[CallEntries]:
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


def fold(links: Iterable[ChainEntry]) -> list[CallEntries]:
    """Newest first."""
    runs: dict[str, dict[str, _CallPart]] = defaultdict(dict)
    for link in links:
        runs[link.entry.run][link.entry.id] = _part(link.entry)
    folded = [account for parts in runs.values() for account in _accounts_of_run(parts)]
    return sorted(folded, key=lambda account: account.call.at)[::-1]


def _part(entry: Entry) -> _CallPart:
    try:
        facts = msgspec.json.decode(entry.facts, type=CallMetadata)
        return _CallPart(entry, facts, msgspec.json.decode(entry.line or "{}", type=AuditLine))
    except msgspec.DecodeError as error:
        raise BacktrailError("An audit entry is damaged: `backtrail audit verify` says which.") from error


def _accounts_of_run(parts: dict[str, _CallPart]) -> Iterator[CallEntries]:
    by_span: dict[str, list[_CallPart]] = defaultdict(list)
    for part in sorted(parts.values(), key=lambda part: (part.entry.kind == "intent", part.facts.index)):
        by_span[part.facts.span].append(part)
    for tool in build_tree([_sketch(of_span) for of_span in by_span.values()]):
        if tool.kind == "tool":
            own = by_span.get(tool.id, [])
            drawn_on = [parts[value.preview] for value in (tool.input, tool.output) if value]
            yield _account(tool, own + [part for part in drawn_on if part not in own])


def _sketch(parts: list[_CallPart]) -> Span:
    """Its previews are entry ids, to find the entries again wherever the tree puts their values."""
    entry, facts, line = parts[0].entry, parts[0].facts, parts[0].line
    span = Span(run=entry.run, id=facts.span, kind="model", name="turn")
    for field in ("parent", "started_at", "duration_s", "order", "instrumentation", "response_id"):
        setattr(span, field, getattr(facts, field))
    if entry.kind in ("ask", "reply"):
        span.asks = [_ask(part) for part in parts if part.entry.kind == "ask"]
        span.replies = [_reply(part) for part in parts if part.entry.kind == "reply"]
    else:
        span.kind, span.name, span.status, span.call_id = "tool", facts.tool, facts.status, facts.call_id
        span.input = None if line.input is None else _value(parts[0])
        span.output = None if line.output is None else _value(parts[0])
    return span


def _ask(part: _CallPart) -> ToolCall:
    return ToolCall(part.facts.call_id, part.facts.tool, _value(part))


def _reply(part: _CallPart) -> ToolResult:
    rejection = Rejection("", "") if part.facts.status == "rejected" else None
    return ToolResult(part.facts.call_id, part.facts.tool, _value(part), rejection)


def _value(part: _CallPart) -> Value:
    return Value(part.entry.id, 0, part.facts.input_hash)


def _account(tool: Span, parts: list[_CallPart]) -> CallEntries:
    entry, facts = parts[0].entry, parts[0].facts
    call = AuditedCall(
        run=entry.run,
        span=rebuilt_id(facts.span, facts.index) if entry.kind == "ask" else facts.span,
        tool=facts.tool,
        key=_first(part.facts.key for part in reversed(parts)),  # an intent's has met no masker
        outcome="unknown" if tool.status == "open" else tool.status,
        at=from_us(entry.at_us),
        effect=facts.effect,
        after_the_fact=entry.kind not in ("intent", "outcome"),
        agent=_first(part.facts.agent for part in parts),
        user=_first(part.line.user for part in parts),
        input=_first(part.line.input for part in parts),
        output=_first(part.line.output for part in parts),
        erased=not entry.has_content,
    )
    return CallEntries(call, [part.entry for part in parts])


def _first(texts: Iterable[str | None]) -> str | None:
    return next(filter(None, texts), None)
