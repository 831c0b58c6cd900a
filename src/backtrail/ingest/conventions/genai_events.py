"""Reads GenAI content that is sent as events: on the span, as log records, or as a list in one attribute."""

from typing import Any

from backtrail.ingest.conventions.attributes import Convention, SpanAttributes, present, text
from backtrail.ingest.span_data import Attributes, Event, OtelSpanData
from backtrail.llm.messages import parse_embedded_json
from backtrail.trace.values import as_dict

_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_CHOICE = "gen_ai.choice"
ATTRIBUTE_EVENTS = (
    "gen_ai.client.inference.operation.details",
    "gen_ai.content.prompt",
    "gen_ai.content.completion",
)
"""Events whose attributes count as the span's own."""


def log_event(name: str, attributes: Attributes, body: Any) -> Event | None:
    """Convert a log record to an event, if it holds a model call's content."""
    name = name or text(attributes.get("event.name")) or ""
    if name in _ROLES or name == _CHOICE or name in ATTRIBUTE_EVENTS:
        content = parse_embedded_json(body)
        return name, attributes | (content if type(content) is dict else present(content=content))
    return None


def _refine(facts: SpanAttributes, span: OtelSpanData) -> None:
    messages, choices = [], []
    for name, attributes in span.events or _listed_events(facts):
        content = attributes | as_dict(parse_embedded_json(attributes.get("gen_ai.event.content")))
        if name in _ROLES:
            messages.append(_message(_ROLES[name], content))
        elif name == _CHOICE:
            facts.setdefault("finish_reason", content.get("finish_reason"))
            message = parse_embedded_json(content.get("message", content.get("content")))
            choices.append(_message("assistant", content | (as_dict(message) or {"content": message})))
    if facts.get("operation") == "execute_tool":
        # Strands reports a tool's arguments as a message, and its result as a choice.
        found = present(input=messages and messages[0].get("content"), output=choices and choices[0])
    else:
        found = present(messages=messages, reply=choices and choices[0])
    for fact, value in found.items():
        facts.setdefault(fact, value)


def _listed_events(facts: SpanAttributes) -> list[Event]:
    events = parse_embedded_json(facts["events"])
    if type(events) is not list:
        return []
    return [(text(event.get("event.name")) or "", event) for event in events if type(event) is dict]


def _message(role: str, event: Attributes) -> dict[str, Any]:
    content = event.get("content")
    blocks = parse_embedded_json(content)
    if type(blocks) is list and all(type(block) is dict for block in blocks):
        content = blocks
    return present(
        role=text(event.get("role")) or role,
        content=content,
        tool_calls=parse_embedded_json(event.get("tool_calls")),
        tool_call_id=event.get("id") if role == "tool" else None,
    )


CONVENTION = Convention(names={"events": ["events"]}, markers=("events",), refine=_refine)
