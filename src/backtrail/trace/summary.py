"""Computes a run's summary from its tree."""

import math
import re
from collections.abc import Sequence
from datetime import datetime

from backtrail.trace.records import WRITES, RunInfo, Span, Stop, Summary
from backtrail.trace.shortening import shorter_preview

SERVICE_TAG = "service.name"
QUESTION_CHARS = 200
MAX_LISTED = 500  # tools, scores or documents in one summary
_NOT_IN_A_WORD = re.compile(r"[^\w.-]+")
_REQUEST = re.compile(r"(?:HTTP )?(?:GET|POST|PUT|PATCH|DELETE|HTTP|WEBSOCKET)(?: (/\S*))?")
_ROUTE_PARAMETER = re.compile(r"/(?:[{<:][^/]*|\d+(?![^/]))")
_NO_INFO = RunInfo()


def run_name(agent: str, day: datetime, run_id: str) -> str:
    """Return a run's name, which can be pasted into a command or an address without quoting."""
    return f"{_as_word(agent) or 'run'}-{day.date().isoformat()}-{run_id[:8]}"


def _as_word(name: str) -> str:
    return _NOT_IN_A_WORD.sub("-", name).strip("-")


def _agent_name(root: Span) -> str:
    """Return the root's name. If the root is a web request, return its route as a word: `chat`."""
    request = _REQUEST.fullmatch(root.name) if root.instrumentation in ("otel", "derived") else None
    return (_as_word(_ROUTE_PARAMETER.sub("", request[1] or "")) or "agent") if request else root.name


def has_failed(stop: Stop, wrong: bool) -> bool:
    """Return whether a run failed. One that is still running has not."""
    return wrong or stop not in ("answered", "cancelled", "running")


def summarise(tree: Sequence[Span], stored_at: datetime, *, silent: bool = False) -> Summary:
    """Return the summary. `silent` means that no more spans are expected, so an open run is abandoned."""
    root = tree[0]
    info = root.info or _NO_INFO
    agent = info.agent or str(info.tags.get(SERVICE_TAG) or _agent_name(root))
    stop = _stop(root, silent)
    turns = [span for span in tree if span.kind == "model"]
    inputs = (span.input for span in (root, *turns[:1]) if span.input and span.input.preview != "{}")
    asked = None if info.trigger == "schedule" else next(inputs, None)
    summary = Summary(
        id=root.run,
        name=run_name(agent, root.started_at or stored_at, root.run),
        agent=agent,
        trigger=info.trigger,
        user=info.user,
        session=info.session,
        env=info.env,
        version=info.version,
        models=sorted({model for turn in turns if (model := turn.model or turn.requested_model)}),
        prompts=sorted({_prompt(span) for span in tree if span.prompt}),
        started_at=root.started_at,
        duration_s=root.duration_s,
        stop=stop,
        failed=has_failed(stop, False),
        turns=len(turns),
        tags=info.tags,
        question=shorter_preview(asked, QUESTION_CHARS) if asked else None,
        parent=info.parent,
        replay_of=info.replay_of,
        lost=info.lost,
        tools=sorted({span.name for span in tree if span.kind == "tool"})[:MAX_LISTED],
        scores=_scores(tree),
        documents=_documents(tree),
        finish_reason=turns[-1].finish_reason if turns else None,
    )
    _count(summary, tree)
    _add_usage(summary, turns, root)
    return summary


def _stop(root: Span, silent: bool) -> Stop:
    if root.status == "open":
        return (root.brake or "abandoned") if silent else "running"
    if root.brake:
        return root.brake
    if root.status in ("cancelled", "paused"):
        return "cancelled"
    return "answered" if root.status == "ok" else "error"


def _scores(tree: Sequence[Span]) -> dict[str, float]:
    """Return each score's value. Where several spans give one, the span that ended last wins."""

    def end(span: Span) -> tuple[float, int]:
        return (span.started_at.timestamp() if span.started_at else 0) + (span.duration_s or 0), -span.depth

    scored = sorted((span for span in tree if span.scores), key=end)
    latest = {name: score.value for span in scored for name, score in (span.scores or {}).items()}
    return {name: latest[name] for name in sorted(latest)[:MAX_LISTED] if math.isfinite(latest[name])}


def _documents(tree: Sequence[Span]) -> list[str]:
    found = (each for span in tree if span.output for each in span.output.documents or ())
    return sorted({name for each in found for name in (each.id, each.source) if name})[:MAX_LISTED]


def _prompt(span: Span) -> str:
    return f"{span.prompt}@{span.prompt_version}" if span.prompt_version else f"{span.prompt}"


def _count(summary: Summary, tree: Sequence[Span]) -> None:
    for span in tree:
        summary.retries += span.retries
        if span.kind == "step":
            summary.steps += 1
        elif span.kind == "tool" and span.status != "paused":  # a paused call counts when it is made again
            summary.tool_calls += 1
            if span.status == "rejected":
                summary.rejections += 1
                continue
            summary.tool_errors += span.status == "error"
            if span.effect in WRITES:
                summary.writes += 1
                summary.irreversible += span.effect == "irreversible"


def _add_usage(summary: Summary, turns: Sequence[Span], root: Span) -> None:
    """Add up tokens and cost. If a call's are unknown, so are the run's, unless its source gave totals."""
    # A call that failed outright is not billed, nor is one that is stated to be free, such as a scripted one.
    billed = [
        call
        for call in turns
        if call.tokens_in is not None or (call.status in ("ok", "cancelled") and call.cost != 0)
    ]
    summary.tokens_in = _total([call.tokens_in for call in billed], root.tokens_in)
    summary.tokens_out = _total([call.tokens_out for call in billed], root.tokens_out)
    if all(
        call.tokens_in is not None for call in billed
    ):  # no count of cached tokens beside one of input is 0
        cached = [call.tokens_cached for call in billed if call.tokens_cached is not None]
        summary.tokens_cached = _total(cached, root.tokens_cached)
    else:
        summary.tokens_cached = root.tokens_cached
    costs = [call.cost for call in turns if call.cost is not None]
    is_whole = costs and all(call.cost is not None for call in billed)
    summary.cost = round(sum(costs), 12) if is_whole else root.cost


def _total(counts: Sequence[int | None], stated: int | None) -> int | None:
    return stated if not counts or None in counts else sum(filter(None, counts))
