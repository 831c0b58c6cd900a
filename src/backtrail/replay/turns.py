"""Reads a stored run's model turns as chat requests, for a replay or a case without the agent's code."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from backtrail.errors import BacktrailError
from backtrail.llm.messages import Message, MessageCall, read_reply
from backtrail.llm.requests import (
    Object,
    chat_request,
    continued,
    guessed_tools,
    previous_response,
    split_request,
    system_text,
)
from backtrail.replay.original import Original
from backtrail.replay.templates import PromptUse
from backtrail.trace.paths import leaves
from backtrail.trace.records import Span, Value
from backtrail.trace.values import as_dict

_DATA_CHARS = 20  # a shorter text may be in a prompt by chance


class RecordedTurn(NamedTuple):
    span: Span
    body: Object
    reply: Message
    lost: list[str]  # what the recorded request had and `body` lacks
    prompt: PromptUse
    tools_guessed: bool = False


def recorded_turns(original: Original) -> tuple[list[RecordedTurn], int]:
    """Return the turns whose messages were kept, and how many others there are."""
    spans = [span for span in original.tree if span.kind == "model" and span.status == "ok"]
    spans.sort(key=lambda span: span.turn or 0)
    turns = list(_read(original, [span for span in spans if _is_held(original, span.input, span.output)]))
    if not turns:
        raise BacktrailError(
            f"{original.run.name} has no turn whose messages and reply were recorded. "
            "Turn on the capture of content in its instrumentation."
        )
    has_definitions = any("tools" in turn.body or "functions" in turn.body for turn in turns)
    return turns if has_definitions else _with_guessed_tools(turns), len(spans) - len(turns)


def _is_held(original: Original, *values: Value | None) -> bool:
    return all(value and value.items != 0 and not original.why_missing(value) for value in values)


def _read(original: Original, spans: list[Span]) -> Iterator[RecordedTurn]:
    def whole(value: Value | None) -> Any:
        return original.values.decoded(handle) if (handle := original.handle(value)) else None

    sources = [original.tree[0].input, *(span.output for span in original.tree if span.kind == "tool")]
    texts = {leaf for value in sources for _, leaf in leaves([whole(value)]) if type(leaf) is str}
    # A text as long as the whole message is the prompt itself, given to the run as an argument.
    holds_data = cache(
        lambda system: any(_DATA_CHARS <= len(text) < len(system) and text in system for text in texts)
    )
    responses: dict[Any, tuple[list[Any], Message]] = {}
    for span in spans:
        output = whole(span.output)
        items, request = split_request(whole(span.input), whole(span.request))
        if earlier := responses.get(previous_response(request)):
            items, request = continued(*earlier, items, request)
        reply = read_reply(output)
        if response_id := span.response_id or as_dict(output).get("id"):
            responses[str(response_id)] = items, reply
        body, lost = chat_request(items, request)
        if original.why_missing(span.request):
            lost.append("its parameters")
        prompt = PromptUse(span.prompt, span.prompt_version, holds_data(system_text(items) or ""))
        yield RecordedTurn(span, body, reply, lost, prompt)


def _with_guessed_tools(turns: list[RecordedTurn]) -> list[RecordedTurn]:
    """Offer each agent only the tools that it called. Its system prompt tells it from the others."""
    calls: defaultdict[str | None, list[MessageCall]] = defaultdict(list)
    agents = [system_text(turn.body["messages"]) for turn in turns]
    for agent, turn in zip(agents, turns, strict=True):
        calls[agent] += turn.reply.calls
    tools = {agent: guessed_tools(own) for agent, own in calls.items()}
    return [
        turn._replace(body=turn.body | {"tools": tools[agent]}, tools_guessed=True) if tools[agent] else turn
        for agent, turn in zip(agents, turns, strict=True)
    ]
