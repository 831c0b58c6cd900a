"""Arranges any set of spans under one root, and notes on each span what had to be repaired."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from hashlib import blake2b

from msgspec import structs

from backtrail.trace.records import Span
from backtrail.trace.values import encode

_UNKNOWN_TIME = datetime.min.replace(tzinfo=UTC)
ENTRY_NOTE = "span.kind"  # is "server" or "consumer" where a trace enters a process


def derived_id(*seeds: object) -> str:
    """Return an id that is always the same for these seeds."""
    return blake2b(repr(seeds).encode(), digest_size=8).hexdigest()


def adjust(span: Span, what: str) -> None:
    span.adjusted = f"{span.adjusted}; {what}" if span.adjusted else what


def extent(spans: Iterable[Span]) -> tuple[datetime | None, float | None]:
    """Return the start of the first span, and the time until all had ended. They must be in time order."""
    start = duration = None
    for span in spans:
        if span.started_at:
            start = start or span.started_at
            if span.duration_s is not None:
                duration = max(duration or 0.0, (span.started_at - start).total_seconds() + span.duration_s)
    return start, duration


def walk(spans: Sequence[Span]) -> list[Span]:
    """Return the first span and its descendants, parents first and siblings as given. Sets `depth`."""
    children: dict[str | None, list[Span]] = {}
    for span in spans[:0:-1]:
        children.setdefault(span.parent, []).append(span)
    ordered, stack = [], [spans[0]]
    while stack:
        span = stack.pop()
        ordered.append(span)
        if below := children.pop(span.id, None):
            depth = span.depth + 1
            for child in below:
                child.depth = depth
            stack += below
    return ordered


def rooted(stored: Sequence[Span]) -> tuple[list[Span], list[Span]]:
    """Return copies of the spans under one root, which comes first: in time order, and in tree order."""
    by_id = _copies(stored)
    spans = sorted(by_id.values(), key=_place)
    tops = [span for span in spans if span.parent not in by_id]
    root = _real_root(tops) or _placeholder_root(spans, tops)
    for span in tops:
        if span.parent is not None:
            adjust(span, "its parent is missing")
        span.parent = root.id
    root.parent, root.depth = None, 0
    if spans[0] is not root:
        spans = [root, *(span for span in spans if span is not root)]
    ordered = walk(spans)
    if len(ordered) < len(spans):
        _break_cycles(spans, {span.id for span in ordered}, by_id)
        ordered = walk(spans)
    return spans, ordered


def _copies(stored: Sequence[Span]) -> dict[str, Span]:
    by_id: dict[str, Span] = {}
    for span in stored:
        earlier = by_id.get(span.id)
        if earlier is None or _precedence(span) > _precedence(earlier):
            by_id[span.id] = span
    for span_id, span in by_id.items():
        by_id[span_id] = copy = structs.replace(span)
        if copy.duration_s is not None and copy.duration_s < 0:
            copy.duration_s = None
            adjust(copy, "it ended before it started")
    return by_id


def _precedence(span: Span) -> tuple[bool, bytes]:
    return span.status != "open", encode(span)


def _place(span: Span) -> tuple[datetime, int, float, str]:
    return span.started_at or _UNKNOWN_TIME, span.order, span.duration_s or 0.0, span.id


def _real_root(tops: list[Span]) -> Span | None:
    parentless = [span for span in tops if span.parent is None and span.kind not in ("model", "tool")]
    if parentless:
        return next((span for span in parentless if span.kind == "run"), parentless[0])
    # The caller of an agent or a service often reports elsewhere, so its span never comes.
    if tops and (tops[0].kind == "run" or ENTRY_NOTE in (tops[0].notes or ())):
        return tops[0] if tops[0].duration_s == extent(tops)[1] else None
    return None


def _placeholder_root(spans: list[Span], tops: list[Span]) -> Span:
    start, duration = extent(spans)
    first = tops[0] if tops else spans[0]
    root = Span(
        run=first.run,
        id=derived_id(first.run),
        kind="run",
        name=first.name,
        started_at=start,
        instrumentation="derived",
    )
    if ended := [span for span in tops if span.parent is None]:
        root.status, root.error, root.duration_s = ended[-1].status, ended[-1].error, duration
    else:
        root.status, root.adjusted = "open", "the root span has not arrived"
    return root


def _break_cycles(spans: list[Span], reached: set[str], by_id: dict[str, Span]) -> None:
    for span in spans:
        path: set[str] = set()
        while span.id not in reached and span.id not in path:
            path.add(span.id)
            span = by_id[span.parent or ""]
        if span.id in path:
            span.parent = spans[0].id
            adjust(span, "its parents formed a cycle")
        reached |= path
