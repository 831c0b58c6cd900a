"""A run's figures, from its tree."""

from collections.abc import Sequence
from datetime import datetime

from backtrail.trace.records import WRITES, RunInfo, Span, Stop, Summary

SERVICE_TAG = "service.name"
QUESTION_CHARS = 200
_NO_INFO = RunInfo()


def run_name(agent: str, day: datetime, run_id: str) -> str:
    return f"{agent}-{day.date().isoformat()}-{run_id[:8]}"


def has_failed(stop: Stop, wrong: bool) -> bool:
    """A run that is still going has not ended in anything yet."""
    return wrong or stop not in ("answered", "cancelled", "running")


def summarise(tree: Sequence[Span], stored_at: datetime, *, silent: bool = False) -> Summary:
    """`silent` says that no more spans are expected, which makes an open run an abandoned one."""
    root = tree[0]
    info = root.info or _NO_INFO
    agent = info.agent or str(info.tags.get(SERVICE_TAG) or root.name)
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
        question=asked.preview[:QUESTION_CHARS] if asked else None,
        parent=info.parent,
        replay_of=info.replay_of,
        lost=info.lost,
    )
    _count(summary, tree)
    _add_usage(summary, turns)
    if summary.tokens_in is None and summary.tokens_out is None and root.tokens_in is not None:
        _add_usage(summary, [root])  # a transcript may give nothing but totals
    return summary


def _stop(root: Span, silent: bool) -> Stop:
    if root.status == "open":
        return (root.brake or "abandoned") if silent else "running"
    if root.brake:
        return root.brake
    if root.status == "cancelled":
        return "cancelled"
    return "answered" if root.status == "ok" else "error"


def _prompt(span: Span) -> str:
    return f"{span.prompt}@{span.prompt_version}" if span.prompt_version else f"{span.prompt}"


def _count(summary: Summary, tree: Sequence[Span]) -> None:
    for span in tree:
        summary.retries += span.retries
        if span.kind == "step":
            summary.steps += 1
        elif span.kind == "tool":
            summary.tool_calls += 1
            if span.status == "rejected":
                summary.rejections += 1
                continue
            summary.tool_errors += span.status == "error"
            if span.effect in WRITES:
                summary.writes += 1
                summary.irreversible += span.effect == "irreversible"


def _add_usage(summary: Summary, calls: Sequence[Span]) -> None:
    costs = []
    unpriced = False
    for call in calls:
        if call.tokens_in is not None:
            summary.tokens_in = (summary.tokens_in or 0) + call.tokens_in
        if call.tokens_cached is not None:
            summary.tokens_cached = (summary.tokens_cached or 0) + call.tokens_cached
        if call.tokens_out is not None:
            summary.tokens_out = (summary.tokens_out or 0) + call.tokens_out
        if call.cost is not None:
            costs.append(call.cost)
        elif call.status in ("ok", "cancelled") or call.tokens_in is not None:
            unpriced = True  # whereas a call that failed outright is not billed
    summary.cost = round(sum(costs), 12) if costs and not unpriced else None
