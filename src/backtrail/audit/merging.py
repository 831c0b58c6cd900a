"""Decides which of a run's audit entries describe the same call.

One call can be reported by a model's request for it, by one or more tool spans, and by the reply that the
next turn saw. These rules are the audit log's own, and use nothing of the trace's tree: entries are kept for
years, and must read the same however the tree changes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from backtrail.audit.entries import AuditLine, CallMetadata, ChainEntry
from backtrail.trace.records import Status

_RANKS = {"decorator": 0, "reported": 0, "wrap": 1, "log": 3}  # the SDK's own report counts most


class CallReport(Struct, eq=False):
    """An entry about a call, decoded."""

    chained: ChainEntry
    metadata: CallMetadata
    line: AuditLine

    @property
    def kind(self) -> str:
        return self.chained.entry.kind


Reports = list[CallReport]  # about one call, the most reliable first
Evidence = Callable[[CallMetadata], object]

# From the surest to the weakest. The SDK's tool spans have no call id.
_TOOL_EVIDENCE: tuple[Evidence, ...] = (
    lambda call: call.call_id,
    lambda call: call.input_hash and (call.tool, call.input_hash),
    lambda call: call.tool,
    lambda call: call.input_hash,
)
_REPLY_EVIDENCE: tuple[Evidence, ...] = (
    lambda call: call.call_id,
    lambda call: call.tool,
    lambda call: call.call_id is None,
)


def merge_reports(reports: Iterable[CallReport]) -> list[Reports]:
    """Group one run's reports by call: its tool spans, then the request for it, then its reply."""
    ordered = sorted(reports, key=_position)
    spans: defaultdict[str, Reports] = defaultdict(list)
    for report in ordered:
        if report.kind not in ("ask", "reply"):
            spans[report.metadata.span].append(report)
    tools = _merge_duplicates(sorted(own, key=lambda r: r.kind == "intent") for own in spans.values())
    asks, replies = (_merge_duplicates([r] for r in ordered if r.kind == kind) for kind in ("ask", "reply"))
    tool_of, reply_of = _pair(asks, tools, _TOOL_EVIDENCE), _pair(asks, replies, _REPLY_EVIDENCE)
    paired = {tool[0] for tool in tool_of.values()}
    # A clock that is off can put a call before the turn that asked for it.
    early = {tool[0].metadata.call_id: tool for tool in tools if tool[0] not in paired}
    calls = []
    for ask in asks:
        call_id, reply = ask[0].metadata.call_id, reply_of.get(ask[0], [])
        if tool := tool_of.get(ask[0]) or (early.pop(call_id, None) if call_id else None):
            tool += ask + reply
        elif reply or not tools:  # where tools report themselves, a call with no span or reply was never made
            calls.append(ask + reply)
    return calls + tools


def status_of(call: Reports) -> Status:
    """Return how a call ended. A framework's span may say `ok` where another report knows better."""
    first, statuses = call[0], {report.metadata.status for report in call}
    if first.kind == "ask":
        return next((report.metadata.status for report in call if report.kind == "reply"), "open")
    status, of_spans = first.metadata.status, {r.metadata.status for r in call if r.kind != "reply"}
    if status == "ok" and first.metadata.instrumentation == "otel":
        return "rejected" if "rejected" in statuses else "error" if "error" in of_spans else "ok"
    return "rejected" if status == "error" and "rejected" in of_spans else status


def _position(report: CallReport) -> tuple[object, ...]:
    span = report.metadata
    started = span.started_at.timestamp() if span.started_at else 0
    # A turn sees replies before it asks. Its first request is paired first, so it sorts last.
    place_in_turn = (1, -span.index) if report.kind == "ask" else (0, span.index)
    return started, span.order, span.span, place_in_turn


def _merge_duplicates(groups: Iterable[Reports]) -> list[Reports]:
    """Merge the groups that several instrumentations made of one tool span, request or reply."""
    merged: list[Reports] = []
    by_span: defaultdict[str | None, list[Reports]] = defaultdict(list)
    by_parent: defaultdict[str | None, list[Reports]] = defaultdict(list)
    running: list[Reports] = []  # those from OpenTelemetry or with an id, while their span lasts
    for group in groups:
        report, span = group[0], group[0].metadata
        running = [other for other in running if any(_overlap(r.metadata, span) for r in other)]
        near = [*by_span[span.parent], *by_parent[span.span], *running]
        twins = [other for other in near if _is_duplicate(other, report)]
        if twin := max(
            twins, key=lambda other: other[0].metadata.input_hash == span.input_hash, default=None
        ):
            twin += group
            twin.sort(key=lambda each: _RANKS.get(each.metadata.instrumentation, 2))
        else:
            merged.append(group)
            if span.instrumentation == "otel" or span.call_id:
                running.append(group)
        by_span[span.span].append(twin or group)
        by_parent[span.parent].append(twin or group)
    return merged


def _is_duplicate(group: Reports, report: CallReport) -> bool:
    new = report.metadata
    sources = [each.metadata for each in group]
    if any(old.span == new.span or old.instrumentation == new.instrumentation != "otel" for old in sources):
        return False
    same = _is_same_item if report.kind in ("ask", "reply") else _is_same_tool_call
    return any(same(old, new) for old in sources)


def _is_same_item(old: CallMetadata, new: CallMetadata) -> bool:
    """Return whether two requests, or two replies, are the same item of the same model call."""
    if old.response_id and new.response_id:
        same_turn = old.response_id == new.response_id
    else:
        same_turn = _is_nested(old, new)
    if old.call_id and new.call_id:
        return same_turn and old.call_id == new.call_id
    return same_turn and (old.tool, old.index) == (new.tool, new.index)


def _is_same_tool_call(old: CallMetadata, new: CallMetadata) -> bool:
    sources, nested = (old.instrumentation, new.instrumentation), _is_nested(old, new)
    if old.call_id and new.call_id:
        return old.call_id == new.call_id and (nested or old.tool == new.tool)
    if nested and "otel" in sources:
        same_input = old.input_hash is not None and old.input_hash == new.input_hash
        return old.tool == new.tool or (sources[0] != sources[1] and same_input)
    # Some frameworks do not make their span current, so a decorated tool's span lands beside it.
    return sources == ("otel", "decorator") and old.tool == new.tool


def _is_nested(one: CallMetadata, other: CallMetadata) -> bool:
    return one.parent == other.span or other.parent == one.span


def _overlap(earlier: CallMetadata, later: CallMetadata) -> bool:
    if not (earlier.started_at and later.started_at):
        return False
    gap = later.started_at.timestamp() - earlier.started_at.timestamp()
    return gap == 0 or gap < (earlier.duration_s or 0)


def _pair(
    asks: list[Reports], answers: list[Reports], evidence: Sequence[Evidence]
) -> dict[CallReport, Reports]:
    """Give each answer the latest unanswered request before it, since call ids get reused."""
    paired: dict[CallReport, Reports] = {}
    unpaired = sorted([*asks, *answers], key=lambda group: _position(group[0]))
    for key_of in evidence:
        waiting: defaultdict[object, list[CallReport]] = defaultdict(list)
        for group in unpaired:
            key = next(filter(None, (key_of(report.metadata) for report in group)), None)
            if group[0].kind == "ask":
                waiting[key].append(group[0])
            elif key and waiting[key]:
                paired[waiting[key].pop()] = group
        done = {*paired, *(answer[0] for answer in paired.values())}
        unpaired = [group for group in unpaired if group[0] not in done]
    return paired
