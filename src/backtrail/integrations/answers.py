"""Finds a run's answer in what its entry function returns or streams.

A framework's results and events also hold its clients, its whole history and random ids. Those are not the
answer, and no replay would repeat them. Classes are recognised by name, so that nothing is imported.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

from backtrail.streamed_text import SOURCE_KEYS
from backtrail.trace.values import as_dict, decode

_MAX_DEPTH = 4
_MAX_ITEMS = 20
_TEXT_KEYS = ("delta", "token", "content", "text", "chunk")
_EVENT_NAME = re.compile(r"^event: ?(.*?)\r?$", re.MULTILINE)
_SERVER_SENT_EVENT = re.compile(r"(?:(?:event|id|retry)?:.*\r?\n)*data:")
_EVENT_DATA = re.compile(r"^data: ?(.*?)\r?$", re.MULTILINE)


class Text(NamedTuple):
    """The text in one streamed item."""

    text: str = ""
    whole: bool = False  # a complete message, which counts only if no tokens are streamed
    source: tuple[str, ...] = ()  # such as the node that made it, or the type of its event


def _package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_message(value: Any) -> bool:
    """Other classes of those modules are not messages, such as the text of one or a generated picture."""
    return _package(value) in ("langchain_core", "pydantic_ai") and any(
        cls.__name__ in ("BaseMessage", "ModelRequest", "ModelResponse") for cls in type(value).__mro__
    )


def _is_history(value: Any) -> bool:
    return type(value) is list and bool(value) and _is_message(value[-1])


def returned_answer(value: Any, depth: int = 0) -> Any:
    """Return the value with each framework result, message or history in it reduced to its answer."""
    if type(value) is str or depth > _MAX_DEPTH:
        return value
    if _is_history(value):
        return returned_answer(value[-1])
    if isinstance(value, dict) and len(value) <= _MAX_ITEMS:
        answer = {key: returned_answer(part, depth + 1) for key, part in value.items()}
        only_messages = answer.keys() == {"messages"} and _is_history(value["messages"])
        return answer["messages"] if only_messages else answer
    if type(value) in (list, tuple) and len(value) <= _MAX_ITEMS:
        return [returned_answer(part, depth + 1) for part in value]
    if _is_message(value):
        return str(getattr(value, "text", None) or "")
    match _package(value), type(value).__name__:
        case "agents", "RunResult" | "RunResultStreaming":
            return value.final_output
        case "pydantic_ai", "AgentRunResult":
            return value.output
        case "langgraph", "Interrupt" | "GraphOutput":
            return returned_answer(value.value, depth + 1)
        case "starlette", "JSONResponse":
            return decode(value.body)
        case "starlette", "PlainTextResponse" | "HTMLResponse":
            return value.body.decode(errors="replace")
    return value


def streamed_text(item: Any) -> Text | None:
    """Return the text in a framework's event, a server-sent event or a line of JSON. None for other items."""
    if type(item) is bytes:
        item = item.decode(errors="replace")
    if isinstance(item, str):  # LangChain's `message.text` is of a subclass
        return _framed_text(item) if type(item) is str else Text(str(item))
    if type(item) is tuple:
        return _tuple_text(item)
    if isinstance(item, dict):
        return _dict_text(item)
    if type(item).__name__ == "ServerSentEvent":
        data = item.data if item.data is not None else getattr(item, "raw_data", None)
        return _from(_payload_text(data), item.event)
    reader = _EVENT_READERS.get(_package(item))
    return reader(item) if reader else None


def _from(found: Text, *source: Any) -> Text:
    return found._replace(source=(*found.source, *(part for part in source if type(part) is str)))


def _tuple_text(item: tuple[Any, ...]) -> Text | None:
    """Read ("token", text), or a chunk to which LangGraph has added the mode, the namespace or metadata."""
    if list(map(type, item)) == [str, str] and item[0] in _TEXT_KEYS:
        return Text(item[1])
    found = next(filter(None, (streamed_text(part) for part in item if type(part) is not str)), None)
    return found and _from(found, *(as_dict(part).get("langgraph_checkpoint_ns") for part in item))


def _framed_text(item: str) -> Text | None:
    if item.endswith(("\n\n", "\r\n\r\n")) and _SERVER_SENT_EVENT.match(item):
        events = ("\n".join(_EVENT_DATA.findall(event)) for event in re.split(r"\r?\n\r?\n", item))
        first, *others = map(_payload_text, events)
        text = first.text + "".join(other.text for other in others)
        return _from(Text(text, source=first.source), *_EVENT_NAME.findall(item)[:1])
    return _payload_text(item) if item.startswith('{"') and item.endswith("}\n") else None


def _payload_text(data: Any) -> Text:
    if type(data) is str and data.startswith(('{"', '"')):
        with suppress(ValueError):
            data = decode(data)
    if isinstance(data, str):
        return Text("" if data == "[DONE]" else str(data))
    return (_dict_text(data) if isinstance(data, dict) else None) or Text()


def _dict_text(item: dict[Any, Any]) -> Text | None:
    if "run_id" in item and "event" in item:  # LangChain's `astream_events`
        is_token = item["event"] == "on_chat_model_stream"
        found = streamed_text(item["data"]["chunk"]) if is_token else Text()
        return found and _from(found, item["run_id"])
    source = map(item.get, SOURCE_KEYS)
    for key in _TEXT_KEYS:
        if isinstance(item.get(key), str):
            return _from(Text(str(item[key])), *source)
    if "data" in item:  # sse-starlette's events, and LangGraph's of version 2
        found = _payload_text(item["data"]) if isinstance(item["data"], str) else streamed_text(item["data"])
        return found and _from(found, *source)
    for state in (item, *item.values()):  # LangGraph's state, or its updates by node
        if isinstance(state, dict) and (messages := state.get("messages")):
            return streamed_text(messages[-1] if type(messages) is list else messages)
    return None


def _langchain_text(message: Any) -> Text:
    kind = getattr(message, "type", None)
    return Text(str(message.text), whole=kind == "ai") if kind in ("ai", "AIMessageChunk") else Text()


def _agents_text(event: Any) -> Text:
    data = getattr(event, "data", None)
    return Text(data.delta if data and data.type == "response.output_text.delta" else "")


def _pydantic_ai_text(event: Any) -> Text:
    kind = getattr(event, "event_kind", None)
    if kind == "part_start" and event.part.part_kind == "text":
        return Text(event.part.content)
    if kind == "part_delta" and event.delta.part_delta_kind == "text":
        return Text(event.delta.content_delta)
    return Text(getattr(event, "text", None) or "", whole=True)


_EVENT_READERS = {"langchain_core": _langchain_text, "agents": _agents_text, "pydantic_ai": _pydantic_ai_text}
