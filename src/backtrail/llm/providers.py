"""Describes three model APIs: where each keeps its messages, and how to assemble its streamed response."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from backtrail.llm.messages import parse_embedded_json
from backtrail.trace.values import as_dict, decode, encode, objects

Object = dict[str, Any]


class ProviderApi(NamedTuple):
    name: str  # of its spans
    path: str
    context: str  # the parameter that holds the messages
    system: str  # and the one that holds a system prompt apart from them
    assemble: Callable[[Sequence[Object]], tuple[Object, bool]]  # the response, and whether it is complete


class _StreamedText(list[str]):
    """Holds the pieces of a streamed text, which are joined once at the end."""


_NAMING = {"role", "id", "type", "name", "finish_reason", "format"}  # some servers repeat these in each delta


def _add(whole: Object, delta: Object) -> None:
    """Merge a delta into the whole. Text is appended, and list items with the same `index` are merged."""
    for key, value in delta.items():
        known = whole.get(key)
        if type(value) is str and key not in _NAMING:
            if type(known) is not _StreamedText:
                known = whole[key] = _StreamedText([known] if type(known) is str else [])
            known.append(value)
        elif type(value) is dict:
            if type(known) is not dict:
                known = whole[key] = {}
            _add(known, value)
        elif type(value) is list:
            if type(known) is not list:
                known = whole[key] = []
            for item in value:
                _add_item(known, item)
        elif value or known is None:
            whole[key] = value


def _add_item(items: list[Any], item: Any) -> None:
    index = as_dict(item).get("index")
    if index is None:
        items.append(item)
        return
    known = next((each for each in reversed(items) if as_dict(each).get("index") == index), None)
    # Some servers number every call of a reply 0, and tell them apart by id alone.
    if known is None or (item.get("id") and known.get("id") not in (None, item["id"])):
        items.append(known := {})
    _add(known, item)


def _joined(value: Any) -> Any:
    if type(value) is _StreamedText:
        return "".join(value)
    if type(value) is dict:
        return {key: _joined(part) for key, part in value.items()}
    return [_joined(part) for part in value] if type(value) is list else value


def _chat(chunks: Sequence[Object]) -> tuple[Object, bool]:
    response: Object = {}
    choices: list[Object] = []
    for chunk in chunks:
        for choice in chunk.pop("choices", None) or ():
            _add_item(choices, {"index": 0} | choice)
        response.update((key, value) for key, value in chunk.items() if value)
    choices = _joined(choices)
    for choice in choices:
        choice["message"] = {"role": "assistant", "content": None} | as_dict(choice.pop("delta", None))
        for call in choice["message"].get("tool_calls") or ():
            call.pop("index", None)
    response.pop("obfuscation", None)
    complete = bool(choices) and all(choice.get("finish_reason") for choice in choices)
    return response | {"object": "chat.completion", "choices": choices}, complete


def _responses(events: Sequence[Object]) -> tuple[Object, bool]:
    response: Object = next(
        (as_dict(each["response"]) for each in reversed(events) if "response" in each), {}
    )
    complete = response.get("status") in ("completed", "incomplete", "failed")
    if complete and response.get("output"):
        return response, True
    items: dict[Any, Object] = {}
    for event in events:
        kind, place = event.get("type"), event.get("output_index")
        if kind in ("response.output_item.added", "response.output_item.done"):
            items[place] = as_dict(event.get("item"))
        elif kind == "response.function_call_arguments.delta":
            _add(items.setdefault(place, {}), {"arguments": event.get("delta")})
        elif kind == "response.output_text.delta":
            item = items.setdefault(place, {"type": "message", "role": "assistant"})
            item["content"] = item.get("content") or [{"type": "output_text", "annotations": []}]
            _add(item["content"][-1], {"text": event.get("delta")})
    return response | {"output": _joined(list(items.values()))}, complete


def _messages(events: Sequence[Object]) -> tuple[Object, bool]:
    response: Object = {}
    blocks: dict[Any, Object] = {}
    for event in events:
        kind, delta = event.get("type"), as_dict(event.get("delta"))
        if kind == "content_block_delta":
            if delta.pop("type", None) == "citations_delta":
                delta = {"citations": [delta.get("citation")]}
            _add(blocks.setdefault(event.get("index"), {}), delta)
        elif kind == "content_block_start":
            blocks[event.get("index")] = as_dict(event.get("content_block"))
        elif kind == "message_start":
            response = as_dict(event.get("message"))
        elif kind == "message_delta":
            totals = {key: count for key, count in as_dict(event.get("usage")).items() if count is not None}
            response |= delta | {"usage": as_dict(response.get("usage")) | totals}
    content = _joined(list(blocks.values()))
    for block in content:
        if arguments := block.pop("partial_json", None):
            block["input"] = parse_embedded_json(arguments)
    complete = bool(response.get("stop_reason"))
    if not complete:  # the count at the start is a placeholder
        as_dict(response.get("usage")).pop("output_tokens", None)
    return response | {"content": content}, complete


CHAT = ProviderApi("openai.chat", "/chat/completions", "messages", "", _chat)
RESPONSES = ProviderApi("openai.responses", "/responses", "input", "instructions", _responses)
MESSAGES = ProviderApi("anthropic.messages", "/v1/messages", "messages", "system", _messages)
DIALECTS = (CHAT, RESPONSES, MESSAGES)


def api_at(path: str) -> ProviderApi | None:
    path = path.partition("?")[0]
    return next((dialect for dialect in DIALECTS if path == dialect.path), None)


def whole_response(output: Any) -> Any:
    """Return the response that a list of stream events adds up to, and any other value unchanged."""
    events = objects(output)
    first = events[0] if events else {}
    if first.get("object") == "chat.completion.chunk" or "prompt_filter_results" in first:
        api = CHAT
    elif first.get("type") == "response.created":
        api = RESPONSES
    elif first.get("type") == "message_start":
        api = MESSAGES
    else:
        return output
    try:
        return api.assemble(decode(encode(events)))[0]  # a copy, since assembling changes the events
    except (TypeError, AttributeError, LookupError, RecursionError):  # they only start like a stream
        return output
