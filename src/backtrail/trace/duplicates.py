"""Makes each call count once, however many instrumentations reported it."""

from collections import deque
from collections.abc import Sequence

from backtrail.trace.records import Span
from backtrail.trace.repair import adjust

_USAGE = ("tokens_in", "tokens_cached", "tokens_cache_write", "tokens_out", "cost")
_COUNTED = (*_USAGE, "asks", "replies", "hosted_calls", "sources", "rejection", "effect", "finish_reason")
_SHARED = (
    *_COUNTED,
    *("model", "requested_model", "response_id", "call_id", "prompt", "prompt_version", "context_window"),
    *("input", "output", "request", "error", "retry_reasons", "hash_key", "purpose"),
)
# The SDK's own report is the one that a replay can use; a log record has no times.
_RANKS = {"decorator": 0, "reported": 0, "wrap": 1, "log": 3}
_PARALLEL_CALLS = 64
_NEARLY_ALL = 0.95


def merge_duplicates(timeline: Sequence[Span], ordered: Sequence[Span]) -> None:
    """Keep one span for each call, filled in from its duplicates, and change their kind to `other`."""
    _merge_nested(ordered)
    if len({span.instrumentation for span in timeline}) > 1 or timeline[0].instrumentation == "otel":
        _merge_siblings(timeline)


def _merge_nested(ordered: Sequence[Span]) -> None:
    """Merge calls with the duplicates nested in them, working from the leaves up."""
    beneath: dict[str | None, list[Span]] = {}
    for span in reversed(ordered):
        calls = beneath.pop(span.id, None)
        if span.kind == "model":
            calls = _merge_model_calls(span, calls[::-1]) if calls else [span]
        elif span.kind == "tool":
            twin = calls and next((call for call in calls if _is_same_tool_call(span, call)), None)
            calls = [_merge(span, twin) if twin else span]
        elif span.kind == "run" and span.instrumentation == "otel" and calls:
            calls = [span]
        elif span.kind != "other" or not calls:
            continue
        if siblings := beneath.get(span.parent):
            siblings += calls
        else:
            beneath[span.parent] = calls


def _merge_model_calls(outer: Span, beneath: list[Span]) -> list[Span]:
    inner = [call for call in beneath if call.kind == "model"]
    holds_an_agent = (
        outer.instrumentation == "otel" and outer.tokens_in is None and any(s.kind == "run" for s in beneath)
    )
    if (
        holds_an_agent
        or len({call.response_id or call.id for call in inner if call.instrumentation != "log"}) > 1
    ):
        _demote(outer, "it repeats the calls beneath it")
        return inner[::-1]
    for call in inner:
        outer = _merge(outer, call)
    return [outer]


def _is_same_tool_call(outer: Span, inner: Span) -> bool:
    if inner.kind != "tool" or "otel" not in (outer.instrumentation, inner.instrumentation):
        return False
    if outer.call_id and inner.call_id:
        return outer.call_id == inner.call_id
    return outer.name == inner.name or (
        outer.instrumentation != inner.instrumentation and _same_input(outer, inner)
    )


def _same_input(one: Span, other: Span) -> bool:
    return bool(one.input and other.input and one.input.hash == other.input.hash)


def _merge_siblings(timeline: Sequence[Span]) -> None:
    latest: dict[tuple[str, str], Span] = {}
    unmatched: dict[str, list[Span]] = {}
    recent: deque[Span] = deque(maxlen=_PARALLEL_CALLS)
    for span in timeline:
        if span.kind not in ("model", "tool"):
            continue
        if identity := span.response_id if span.kind == "model" else span.call_id:
            earlier = latest.get((span.kind, identity))
            if earlier and earlier.kind != "other" and _is_repeat(earlier, span):
                latest[span.kind, identity] = _merge(earlier, span)
                continue
            latest[span.kind, identity] = span
        if span.kind == "tool":
            _merge_into_framework_call(span, unmatched)
        elif twin := next(
            (call for call in recent if call.name != span.name and _encloses(call, span)), None
        ):
            recent.remove(twin)
            _merge(twin, span)
        else:
            recent.append(span)


def _encloses(outer: Span, inner: Span) -> bool:
    """Return whether two spans with no id in common are one call, by model, time, usage and reply."""
    if (
        outer.kind != "model"
        or "otel" not in (outer.instrumentation, inner.instrumentation)
        or not _starts_during(outer, inner)
    ):
        return False
    if outer.response_id and inner.response_id:
        return False
    assert outer.started_at and inner.started_at
    whole, part = outer.duration_s or 0.0, inner.duration_s or 0.0
    shorter, longer = sorted((outer.model or "", inner.model or ""), key=len)
    if shorter not in longer:
        return False
    ends_inside = (inner.started_at - outer.started_at).total_seconds() + part <= whole
    # Without usage, as in many streams, the reply tells. A stream's two spans may end in either order.
    same_reply = any(_reply(outer)) and _reply(outer) == _reply(inner)
    is_wrapped = inner.instrumentation != outer.instrumentation
    if outer.tokens_in is None or inner.tokens_in is None:
        return same_reply or (
            ends_inside and (part > _NEARLY_ALL * whole or (is_wrapped and not outer.output))
        )
    same_usage = (outer.tokens_in, outer.tokens_out) == (inner.tokens_in, inner.tokens_out)
    return same_usage and (ends_inside or (same_reply and is_wrapped))


def _reply(turn: Span) -> tuple[str, list[tuple[str, str | None]]]:
    calls = [(ask.name, ask.input and ask.input.hash) for ask in turn.asks or ()]
    return turn.output.preview if turn.output else "", calls


def _is_repeat(earlier: Span, later: Span) -> bool:
    """Return whether two spans with the same id are one call. Some servers reuse a few ids."""
    if earlier.instrumentation == later.instrumentation != "otel":
        return False
    # The SDK reports a call that did not run once the framework has given up on it.
    if _starts_during(earlier, later) or later.instrumentation == "reported":
        return later.kind == "model" or earlier.name == later.name
    same_usage = (earlier.tokens_in, earlier.tokens_out) == (later.tokens_in, later.tokens_out)
    return later.kind == "model" and same_usage and earlier.name != later.name


def _merge_into_framework_call(tool: Span, unmatched: dict[str, list[Span]]) -> None:
    """Merge a decorated tool's span with the framework's, which is its sibling if it was not made current."""
    if tool.instrumentation == "otel":
        unmatched.setdefault(tool.name, []).append(tool)
    elif tool.instrumentation == "decorator" and (calls := unmatched.get(tool.name)):
        calls[:] = [call for call in calls if call.kind == "tool" and _starts_during(call, tool)]
        if calls:
            _merge(next((call for call in calls if _same_input(call, tool)), calls[0]), tool)


def _starts_during(earlier: Span, later: Span) -> bool:
    if not (earlier.started_at and later.started_at):
        return False
    gap = (later.started_at - earlier.started_at).total_seconds()
    return gap == 0 or gap < (earlier.duration_s or 0.0)


def _merge(first: Span, second: Span) -> Span:
    kept, duplicate = (
        (second, first)
        if _RANKS.get(second.instrumentation, 2) < _RANKS.get(first.instrumentation, 2)
        else (first, second)
    )
    saw_more = (duplicate.asks and not kept.asks) or _known_usage(duplicate) > _known_usage(kept) == 0
    if (
        saw_more
        and kept.instrumentation == duplicate.instrumentation == "otel"
        and duplicate.input
        and duplicate.output
    ):
        # The other is a wrapper's, whose values are its Python arguments and not the messages.
        kept.input, kept.output, kept.sources = duplicate.input, duplicate.output, duplicate.sources
    # A wrapped client saw the provider's own usage, so a cost that it left unknown is unknown.
    is_exact = kept.instrumentation == "wrap" and kept.tokens_in is not None
    if _known_usage(duplicate) > _known_usage(kept) and not is_exact:
        for field in _USAGE:
            setattr(kept, field, getattr(duplicate, field))
    if duplicate.model and kept.model in (None, kept.requested_model):
        kept.model = duplicate.model
    if duplicate.instrumentation == "log" and kept.replies and duplicate.replies:
        kept.replies = kept.replies + duplicate.replies
    failed = (
        kept.instrumentation == "otel"
        and kept.status == "ok"
        and duplicate.status in ("error", "rejected", "paused")
    )
    if failed or (duplicate.status == "rejected" and kept.status == "error"):
        kept.status = duplicate.status
    for field in _SHARED:
        is_settled = (field == "cost" and is_exact) or (
            field in ("error", "rejection") and kept.status == "ok"
        )
        if getattr(kept, field) in (None, []) and not is_settled:
            setattr(kept, field, getattr(duplicate, field))
    kept.retries = max(kept.retries, duplicate.retries)
    _demote(duplicate, f"the same call as {kept.id}")
    return kept


def _known_usage(span: Span) -> int:
    return sum(getattr(span, field) is not None for field in _USAGE)


def _demote(span: Span, why: str) -> None:
    span.kind, span.retries, span.purpose = "other", 0, None
    for field in _COUNTED:
        setattr(span, field, None)
    adjust(span, why)
