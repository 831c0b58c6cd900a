"""Finds the conversation in a record, with whatever the record says about it."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from msgspec import Struct

from backtrail.errors import BacktrailError
from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.payloads import Scalar, scalars
from backtrail.llm.messages import is_history, parse_embedded_json, read_message, read_reply
from backtrail.llm.usage import read_usage
from backtrail.trace.records import BRAKES, Stop
from backtrail.trace.times import from_us, parse_time
from backtrail.trace.values import as_dict

MAX_TAGS = 64
MAX_TAG_CHARS = 1000
_SEARCH_DEPTH = 3
_TIME_KEYS = ("started_at", "start_time", "timestamp", "created_at")
_STOP_KEYS = ("stop", "stop_reason", "termination_reason", "exit_status", "status")
_STOPS: dict[str, Stop] = {
    **{brake: brake for brake in BRAKES},
    **dict.fromkeys(("error", "failed", "exit_error", "exit_api", "exit_format"), "error"),
    **dict.fromkeys(("cancelled", "canceled", "aborted"), "cancelled"),
    **dict.fromkeys(("max_turns", "max_steps", "max_iterations"), "turns"),
    **dict.fromkeys(("exit_cost", "exit_context"), "budget"),
}


class FoundConversation(Struct, kw_only=True):
    messages: list[Any]
    request: dict[str, Any] = {}
    tags: dict[str, Scalar] = {}
    agent: str | None = None
    user: str | None = None
    session: str | None = None
    model: str | None = None
    started_at: datetime | None = None
    stop: Stop = "answered"
    error: str | None = None
    usage: dict[str, Any] = {}  # of the whole run, as fields of a span


def conversation_in(record: Any) -> FoundConversation | None:
    if is_history(record):
        return FoundConversation(messages=record)
    found = list(_histories(record, _SEARCH_DEPTH))
    if not found:
        return None
    holder, key, messages = max(found, key=lambda place: len(place[2]))
    stated = {name.lower(): value for name, value in (holder | record).items() if name != key}
    if system := stated.pop("system", None):
        messages = [{"role": "system", "content": system}, *messages]
    if answer := _logged_response(stated.get("response"), messages):
        messages = [*messages, answer]
    # SWE-agent keeps a run's outcome and totals under `info`.
    outcome = as_dict(stated.get("info"))
    error = text(stated.get("error"))
    return FoundConversation(
        messages=messages,
        request=present(tools=stated.get("tools")),
        tags=scalars(
            {name: value for name, value in record.items() if name != key and name.lower() in stated},
            MAX_TAGS,
            MAX_TAG_CHARS,
        ),
        agent=text(stated.get("agent")),
        user=text(stated.get("user")),
        session=text(stated.get("session") or stated.get("session_id")),
        model=text(stated.get("model")),
        started_at=next(filter(None, (time_in(stated.get(name)) for name in _TIME_KEYS)), None),
        stop=_stop(outcome | stated) or ("error" if error else "answered"),
        error=error,
        usage=read_usage(stated.get("usage") or outcome.get("model_stats")),
    )


def _histories(holder: Any, depth: int) -> Iterator[tuple[dict[str, Any], str, list[Any]]]:
    for key, value in as_dict(holder).items():
        if key == "content" and "role" in holder:  # one message's blocks
            continue
        value = parse_embedded_json(value)
        if is_history(value):
            yield holder, key, value
        elif depth > 1:
            yield from _histories(value, depth - 1)


def _logged_response(response: Any, messages: list[Any]) -> dict[str, Any] | None:
    """A log of requests keeps the last reply beside the messages."""
    if type(response) is not dict or read_message(messages[-1]).role == "assistant":
        return None
    reply = read_reply(response)
    calls = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in reply.calls]
    known = present(model=response.get("model"), usage=response.get("usage"), tool_calls=calls)
    return {"role": "assistant", "content": reply.text, **known}


def _stop(stated: dict[str, Any]) -> Stop | None:
    said = (text(stated.get(name)) for name in _STOP_KEYS)
    return next((_STOPS[word] for word in map(str.lower, filter(None, said)) if word in _STOPS), None)


def time_in(value: Any) -> datetime | None:
    """An ISO 8601 time, or one since 1970 in seconds or any of their thousandths."""
    if type(value) in (int, float) and 10**8 < value < 10**19:
        while value >= 10**11:
            value /= 1000
        return from_us(round(value * 10**6))
    try:
        return parse_time(value) if type(value) is str and value.strip()[:4].isdigit() else None
    except BacktrailError:
        return None
