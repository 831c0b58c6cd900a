"""Numbers the turns, links each tool call to the turn that requested it, and rebuilds calls with no span."""

from collections.abc import Iterator

from msgspec import Struct

from backtrail.trace.framework_errors import refusal_of
from backtrail.trace.pairing import Key, pair_up
from backtrail.trace.records import Span, ToolCall, ToolResult, Value
from backtrail.trace.repair import derived_id
from backtrail.trace.values import as_dict

HANDOFF_PREFIX = "transfer_to_"
BARE_ARGUMENT = "input"  # names an argument that a framework recorded without its name


class _RequestedCall(Struct, eq=False):
    turn: Span
    ask: ToolCall
    # Copied from `ask`, so that one key function reads both a request and its answer.
    call_id: str | None
    name: str
    input: Value | None
    tool: Span | None = None
    reply: ToolResult | None = None


# From the strongest evidence to the weakest. The SDK's tool spans have no call id.
_TOOL_KEYS: tuple[Key, ...] = (
    lambda call: call.call_id,
    lambda call: call.input and (call.name, call.input.hash),
    lambda call: call.name,
    lambda call: call.input and call.input.hash,
)
_REPLY_KEYS: tuple[Key, ...] = (
    lambda call: call.call_id,
    lambda call: call.name,
    lambda call: call.call_id is None,
)


def link_turns(timeline: list[Span]) -> list[Span]:
    """Return the timeline with rebuilt calls added, each after its turn."""
    requests: dict[str, list[_RequestedCall]] = {}
    for number, turn in enumerate([span for span in timeline if span.kind == "model"], 1):
        turn.turn = number
        if turn.asks:
            requests[turn.id] = [
                _RequestedCall(turn, ask, ask.call_id, ask.name, ask.input) for ask in turn.asks
            ]
    if requests:
        timeline = _with_requested_calls(timeline, requests)
    if any(span.hosted_calls for span in timeline):
        timeline = [each for span in timeline for each in (span, *hosted_spans(span))]
    return timeline


def hosted_spans(turn: Span) -> Iterator[Span]:
    """Yield a tool span for each call that the provider ran during this turn."""
    for index, hosted in enumerate(turn.hosted_calls or ()):
        call = hosted.call
        request = _RequestedCall(turn, call, call.call_id, call.name, call.input, reply=hosted.result)
        tool = _rebuilt(request, len(turn.asks or ()) + index)
        tool.status = "rejected" if tool.rejection else "ok"
        tool.instrumentation, tool.adjusted = "reported", "run by the provider"
        yield tool


def _with_requested_calls(timeline: list[Span], requests: dict[str, list[_RequestedCall]]) -> list[Span]:
    _find_answers(timeline, requests)
    # Where tools report themselves, a call with neither span nor reply was never made.
    tools_report = any(span.kind == "tool" for span in timeline)
    # Some frameworks refuse a call before its span begins, and fail the span around its turn instead.
    refusals = {span.id: refusal_of(span.error) for span in timeline if span.error and span.kind == "other"}
    is_paused = any(span.status == "paused" for span in timeline)
    whole = []
    for span in timeline:
        whole.append(span)
        for index, request in enumerate(requests.get(span.id, ())):
            if not (request.tool or request.reply) and (refusal := refusals.pop(span.parent or "", None)):
                request.reply = ToolResult(None, None, None, refusal)
            if request.tool:
                _complete(request.tool, request)
            elif request.reply or not (tools_report or is_paused):
                whole.append(_rebuilt(request, index))
    return whole


def _find_answers(timeline: list[Span], requests: dict[str, list[_RequestedCall]]) -> None:
    tools: list[_RequestedCall | Span] = []
    replies: list[_RequestedCall | ToolResult] = []
    for span in timeline:
        if span.kind == "tool":
            tools.append(span)
        elif span.kind == "model":
            asked = requests.get(span.id, [])[::-1]
            tools += asked
            replies += span.replies or ()
            replies += asked
    for request, tool in pair_up(tools, _RequestedCall, _TOOL_KEYS):
        request.tool = tool
    for request, reply in pair_up(replies, _RequestedCall, _REPLY_KEYS):
        request.reply = reply
    # A handoff's span does not say what its tool was renamed to, so it answers a request that is left over.
    paired = {request.tool.id for request in tools if isinstance(request, _RequestedCall) and request.tool}
    left = [
        each
        for each in tools
        if (not each.tool if isinstance(each, _RequestedCall) else each.id not in paired)
    ]
    for request, tool in pair_up(left, _RequestedCall, [lambda each: True], _is_handoff):
        request.tool, tool.name = tool, request.name
    # A clock that is off can put a call before the turn that asked for it.
    unanswered = {
        r.ask.call_id: r for r in tools if isinstance(r, _RequestedCall) and r.ask.call_id and not r.tool
    }
    if unanswered:
        tied = {request.tool.id for request in tools if isinstance(request, _RequestedCall) and request.tool}
        for span in timeline:
            if span.kind == "tool" and span.call_id in unanswered and span.id not in tied:
                unanswered.pop(span.call_id).tool = span


def _is_handoff(request: _RequestedCall, tool: Span) -> bool:
    return tool.instrumentation == "otel" and tool.name.startswith(HANDOFF_PREFIX) and not tool.input


def _complete(tool: Span, request: _RequestedCall) -> None:
    ask, reply = request.ask, request.reply
    tool.turn = request.turn.turn
    tool.call_id = ask.call_id or tool.call_id
    tool.sources = ask.sources or tool.sources
    if not tool.input or (tool.instrumentation == "otel" and BARE_ARGUMENT in as_dict(tool.input.data)):
        tool.input = ask.input or tool.input
    tool.effect = tool.effect or ask.effect
    if reply and tool.instrumentation in ("otel", "derived"):
        tool.output = tool.output or reply.output
        if reply.rejection and tool.status == "ok":
            tool.status, tool.rejection = "rejected", reply.rejection


def rebuilt_id(turn_id: str, ask_index: int) -> str:
    return derived_id(turn_id, ask_index)


def _rebuilt(request: _RequestedCall, index: int) -> Span:
    turn = request.turn
    tool = Span(
        run=turn.run,
        id=rebuilt_id(turn.id, index),
        parent=turn.parent,
        kind="tool",
        name=request.ask.name,
        order=turn.order,
        status="ok" if request.reply else "open",
        instrumentation="derived",
        hash_key=turn.hash_key,
        adjusted="rebuilt from the messages" if request.reply else "asked for, with no reply seen",
    )
    _complete(tool, request)
    return tool
