"""Writes a whole response as the stream of events that its provider would send."""

import struct
import zlib
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any

from backtrail.llm.messages import as_text
from backtrail.llm.providers import CHAT, MESSAGES, RESPONSES, Object
from backtrail.trace.values import as_dict, encode

_AWS_STRING = 7  # the type of a header's value
_AWS_OVERHEAD = 16  # two lengths and two checksums


def event_stream(dialect: str, response: Object, *, broken_off: bool = False) -> bytes:
    """Return a response as server-sent events. One that has `broken_off` lacks those that would end it."""
    events = list(_EVENTS[dialect](response))
    if dialect == CHAT.name:
        ending = b"" if broken_off else b"data: [DONE]\n\n"
        return b"".join(b"data: %b\n\n" % encode(event) for event in events) + ending
    while broken_off and events[-1]["type"].endswith((".done", "_stop")):
        events.pop()
    return b"".join(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)) for event in events)


def bedrock_stream(response: Object) -> bytes:
    """Return Anthropic's events in the binary framing of AWS event streams."""
    return b"".join(
        _aws_frame(encode({"bytes": b64encode(encode(each)).decode()})) for each in _messages(response)
    )


def _aws_frame(payload: bytes) -> bytes:
    named = {b":message-type": b"event", b":event-type": b"chunk", b":content-type": b"application/json"}
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", _AWS_STRING, len(value)) + value
        for name, value in named.items()
    )
    lengths = struct.pack(">II", _AWS_OVERHEAD + len(headers) + len(payload), len(headers))
    frame = lengths + zlib.crc32(lengths).to_bytes(4) + headers + payload
    return frame + zlib.crc32(frame).to_bytes(4)


def _chat(response: Object) -> Iterator[Object]:
    head = response | {"object": "chat.completion.chunk", "usage": None}
    error = head.pop("error", None)
    for choice in response.get("choices") or ():
        message = dict(choice.get("message") or {})
        place = {"index": choice.get("index", 0), "finish_reason": None}
        deltas = [message]
        for index, call in enumerate(message.pop("tool_calls", None) or ()):
            deltas.append({"tool_calls": [call | {"index": index}]})
        yield from (head | {"choices": [place | {"delta": delta}]} for delta in deltas)
        ending = {key: value for key, value in choice.items() if key != "message"}
        yield head | {"choices": [ending | {"delta": {}}]}
    if response.get("usage"):
        yield head | {"choices": [], "usage": response["usage"]}
    if error:
        yield _error_event(error)


def _responses(response: Object) -> Iterator[Object]:
    begun: Object = response | {"output": [], "usage": None, "status": "in_progress", "error": None}
    events: list[tuple[str, Object]] = [("created", {"response": begun})]
    for index, item in enumerate(response.get("output") or ()):
        place = {"output_index": index, "item_id": item.get("id")}
        events += [(kind, place | fields) for kind, fields in _item_events(item)]
    if response.get("status") in ("completed", "incomplete", "failed"):
        events.append((response["status"], {"response": response}))
    elif error := response.get("error"):
        while events[-1][0].endswith(".done"):
            events.pop()
        events.append(("error", _error_event(error)))
    for number, (kind, fields) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _error_event(error: Any) -> Object:
    """Return the event that a recorded error was, or else one that holds it."""
    return as_dict(error) if as_dict(error).get("type") == "error" else {"type": "error", "error": error}


def _item_events(item: Object) -> Iterator[tuple[str, Object]]:
    if item.get("type") == "message":
        yield "output_item.added", {"item": item | {"content": []}}
        for index, part in enumerate(item.get("content") or ()):
            place: Object = {"content_index": index, "logprobs": []}
            is_text = "text" in part
            yield "content_part.added", place | {"part": part | {"text": ""} if is_text else part}
            if is_text:
                yield "output_text.delta", place | {"delta": part["text"]}
                yield "output_text.done", place | {"text": part["text"]}
            yield "content_part.done", place | {"part": part}
    elif item.get("type") == "function_call":
        yield "output_item.added", {"item": item | {"arguments": ""}}
        yield "function_call_arguments.delta", {"delta": item.get("arguments")}
        yield "function_call_arguments.done", {"arguments": item.get("arguments"), "name": item.get("name")}
    else:
        yield "output_item.added", {"item": item}
    yield "output_item.done", {"item": item}


def _messages(response: Object) -> Iterator[Object]:
    usage = {"output_tokens": 0} | (response.get("usage") or {})
    yield {
        "type": "message_start",
        "message": response | {"content": [], "stop_reason": None, "usage": usage},
    }
    for index, block in enumerate(response.get("content") or ()):
        start = dict(block)
        deltas = []
        for field, (kind, key, empty) in _STREAMED_FIELDS.items():
            if field in block:
                start[field] = empty
                deltas.append({"type": kind, key: as_text(block[field])})
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    if response.get("error"):
        yield {"type": "error", "error": response["error"]}
    elif response.get("stop_reason"):
        ending = {key: response.get(key) for key in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}


_STREAMED_FIELDS: dict[str, tuple[str, str, Any]] = {
    "text": ("text_delta", "text", ""),
    "thinking": ("thinking_delta", "thinking", ""),
    "signature": ("signature_delta", "signature", ""),
    "input": ("input_json_delta", "partial_json", {}),
}
_EVENTS: dict[str, Callable[[Object], Iterator[Object]]] = {
    CHAT.name: _chat,
    RESPONSES.name: _responses,
    MESSAGES.name: _messages,
}
