"""Reads the items of a run's stream: a framework's events, server-sent events and lines of JSON."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from backtrail.integrations.answers import package_of
from backtrail.streamed_text import SOURCE_KEYS
from backtrail.trace.values import as_dict, decode, objects

_TEXT_KEYS = ("delta", "token", "content", "text", "chunk")
_LONE_TEXT_KEYS = ("answer", "response", "output", "reply", "message")  # beside others, fields of a result
_ABOUT_A_CHUNK = re.compile(
    rf"{'|'.join(SOURCE_KEYS)}|done|model|(?:\w+_)?id|created(?:_at)?|timestamp"
).fullmatch
_OPENS_AN_EVENT = re.compile(
    r"(?:data|event):.*\n|(?:id|retry): ?[\w-]+\r?\n(?:\Z|\r?\n|data:|event:)|: ?\w.*\n\r?\n"
).match
_OPENS_A_LATER_EVENT = re.compile(r"(?:data|event|id|retry|):|[a-z]{1,5}\Z|\r?\n").match
_FIELD = re.compile(r"(data|event|id|retry|): ?(.*?)\r?").fullmatch
_HTML_AROUND = re.compile(r"(?s)<(\w+)[^<>]*>([^<>]*)</\1>").fullmatch
_DATA_STREAM_PART = re.compile(r'([0-9a-k]):(".*"|\{".*\}|\[.*\])\n').fullmatch  # of Vercel's AI SDK 4
_LONGEST_REPR = 10_000


class Event(NamedTuple):
    """What one streamed item says."""

    text: str = ""
    whole: bool = False  # a complete message, which counts only if no tokens are streamed
    source: tuple[tuple[str, str], ...] = ()  # such as the node that made it, or the type of its event
    data: Any = None  # JSON in which no text was recognised


class ServerSentEvents:
    """Splits text into events. A handler may yield a line at a time, and a proxy any slice of bytes."""

    def __init__(self) -> None:
        self._has_begun = False
        self._line: list[str] = []
        self._fields: list[tuple[str, str]] = []
        self._other_lines = ""

    @property
    def is_inside_an_event(self) -> bool:
        return bool(self._line or self._fields or self._other_lines)

    def takes(self, text: str) -> bool:
        """Tell whether the text goes on with an event, or opens one."""
        return self.is_inside_an_event or bool(
            (_OPENS_A_LATER_EVENT if self._has_begun else _OPENS_AN_EVENT)(text)
        )

    def read(self, text: str) -> Iterator[Event]:
        self._has_begun = True
        if text.startswith("data:") and not self._line and "data" in dict(self._fields):
            yield self._event()  # the handler leaves out the blank lines
        *ends, rest = text.split("\n")
        for end in ends:
            line, self._line = "".join([*self._line, end]), []
            if field := _FIELD(line):
                self._fields.append((field[1], field[2]))
            elif line.strip("\r"):
                self._other_lines += f"{line}\n"
            else:
                yield self._event()
        self._line += [rest] if rest else []

    def _event(self) -> Event:
        fields, other_lines, self._fields, self._other_lines = self._fields, self._other_lines, [], ""
        if data := [value for name, value in fields if name == "data"]:
            return _from(_payload("\n".join([*data, *other_lines.splitlines()])), dict(fields))
        return Event(other_lines)


def read_event(item: Any) -> Event | None:
    """Read any item but the text of a server-sent event. Return None if it is plain text, or unknown."""
    if isinstance(item, str):
        if type(item) is not str:  # LangChain's `message.text` is of a subclass
            return Event(str(item))
        if part := _DATA_STREAM_PART(item):
            return _payload(part[2]) if part[1] == "0" else Event()
        return _payload(item) if item.startswith(('{"', "{}")) and item.endswith("}\n") else None
    if type(item) is tuple:
        return _from_tuple(item)
    if isinstance(item, dict):
        return _from_dict(item)
    if type(item).__name__ == "ServerSentEvent":
        data = item.data if item.data is not None else getattr(item, "raw_data", None)
        return _from(_payload(data), {"event": item.event})
    reader = _EVENT_READERS.get(package_of(item))
    return reader(item) if reader else None


def _from(found: Event, fields: dict[Any, Any]) -> Event:
    """Add to the event's source what the fields around its text say."""
    named = ((key, fields[key]) for key in SOURCE_KEYS if type(fields.get(key)) is str)
    return found._replace(source=(*found.source, *named))


def _from_tuple(item: tuple[Any, ...]) -> Event | None:
    """Read ("token", text), or a chunk to which LangGraph has added the mode, the namespace or metadata."""
    if list(map(type, item)) == [str, str] and item[0] in _TEXT_KEYS:
        return Event(item[1])
    found = next(filter(None, (read_event(part) for part in item if type(part) is not str)), None)
    return found and _from(found, {"node": as_dict(item[-1]).get("langgraph_checkpoint_ns")})


def _payload(sent: Any) -> Event:
    data = _decoded(sent) if type(sent) is str else sent
    if isinstance(data, str):
        wrapped = _HTML_AROUND(data)
        return Event("" if data == "[DONE]" else wrapped[2] if wrapped else str(data))
    if isinstance(data, dict) and (found := _from_dict(data)):
        return found
    # What the handler has not encoded itself may hold any object, and is not kept.
    is_kept = type(sent) is str and (type(data) is list or _own_keys(as_dict(data)))
    return _from(Event(data=data if is_kept else None), as_dict(data))


def _decoded(text: str) -> Any:
    with suppress(ValueError, TypeError, SyntaxError, RecursionError):
        if text.startswith(('{"', "{}", '[{"', '"')):
            return decode(text)
        if text.startswith("{'") and len(text) < _LONGEST_REPR:
            from ast import literal_eval

            return literal_eval(text)
    return text


def _from_dict(item: dict[Any, Any]) -> Event | None:
    if "run_id" in item and "event" in item:  # LangChain's `astream_events`
        is_token = item["event"] == "on_chat_model_stream"
        found = read_event(as_dict(item.get("data")).get("chunk")) if is_token else Event()
        return found and _from(found, {"source": item["run_id"]})
    if (text := _text_in(item)) is not None:
        return _from(Event(text), item)
    if "data" in item:  # sse-starlette's events, and LangGraph's of version 2
        found = _payload(item["data"]) if isinstance(item["data"], str) else read_event(item["data"])
        return found and _from(found, item)
    for state in (item, *item.values()):  # LangGraph's state, or its updates by node
        if isinstance(state, dict) and (messages := state.get("messages")):
            return read_event(messages[-1] if type(messages) is list else messages)
    return None


def _own_keys(item: dict[Any, Any]) -> list[Any]:
    """Return the keys that hold more than a chunk's source, id or time."""
    return [key for key, value in item.items() if type(value) in (dict, list) or not _ABOUT_A_CHUNK(str(key))]


def _text_in(item: dict[Any, Any]) -> str | None:
    if any(type(who := item.get(key)) is str and who in ("user", "human") for key in ("role", "type")):
        return ""
    if "event_kind" in item:  # Pydantic AI's, as JSON
        part, delta = as_dict(item.get("part")), as_dict(item.get("delta"))
        if item["event_kind"] == "part_start" and part.get("part_kind") == "text":
            return str(part.get("content", ""))
        return str(delta.get("content_delta", "")) if delta.get("part_delta_kind") == "text" else ""
    if choices := objects(item.get("choices")):  # OpenAI's chunks
        return _text_in(as_dict(choices[0].get("delta")))
    is_alone = len(_own_keys(item)) == 1
    for key in (*_TEXT_KEYS, *_LONE_TEXT_KEYS * is_alone):
        if isinstance(item.get(key), str):
            return str(item[key])
    blocks = objects(item.get("content")) or objects([item.get("delta")])  # LangChain's and Anthropic's
    texts = [block["text"] for block in blocks if type(block.get("text")) is str]
    return "".join(texts) if texts else None


def _from_langchain(message: Any) -> Event:
    kind = getattr(message, "type", None)
    return Event(str(message.text), whole=kind == "ai") if kind in ("ai", "AIMessageChunk") else Event()


def _from_agents_sdk(event: Any) -> Event:
    data = getattr(event, "data", None)
    return Event(data.delta if data and data.type == "response.output_text.delta" else "")


def _from_pydantic_ai(event: Any) -> Event:
    kind = getattr(event, "event_kind", None)
    if kind == "part_start" and event.part.part_kind == "text":
        return Event(event.part.content)
    if kind == "part_delta" and event.delta.part_delta_kind == "text":
        return Event(event.delta.content_delta)
    return Event(getattr(event, "text", None) or "", whole=True)


_EVENT_READERS = {
    "langchain_core": _from_langchain,
    "agents": _from_agents_sdk,
    "pydantic_ai": _from_pydantic_ai,
}
