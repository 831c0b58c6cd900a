"""A recorded turn's context, in any provider's format, as a request in OpenAI's chat format."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from backtrail.llm.messages import (
    Message,
    MessageCall,
    MessageResult,
    as_text,
    is_history,
    parse_embedded_json,
    read_message,
)
from backtrail.trace.values import as_dict, objects

Object = dict[str, Any]
_SAMPLING = ("temperature", "top_p", "seed", "response_format")
_CHAT_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "refusal", "function_call"}
_CHAT_PARTS = {"text", "image_url", "input_audio", "file"}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")
_JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}


def chat_body(context: Any, request: Any, calls_seen: Iterable[MessageCall] = ()) -> Object:
    """Without `model`. Where the tools' definitions were not recorded, they are guessed from `calls_seen`."""
    request = as_dict(request)
    if type(context) is dict:  # all the arguments of a decorated function
        request = context | request
        context = next((part for part in context.values() if is_history(part)), as_text(context))
    items = context if type(context) is list else [context]
    if system := request.get("system") or request.get("instructions"):
        items = [{"role": "system", "content": system}, *items]
    body = {key: request[key] for key in _SAMPLING if request.get(key) is not None}
    body["messages"] = items if all(map(_is_chat_message, items)) else _converted(map(read_message, items))
    if tools := recorded_tools(request) or _guessed_tools(calls_seen):
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if (choice := request.get("tool_choice")) in ("required", "none") or "function" in as_dict(choice):
            body["tool_choice"] = choice
    return body


def recorded_tools(request: Any) -> list[Object]:
    listed = objects(parse_embedded_json(as_dict(request).get("tools")))
    tools = []
    for entry in listed:
        for tool in objects(entry.get("function_declarations")) or [as_dict(entry.get("function")) or entry]:
            schema = next((parse_embedded_json(tool[key]) for key in _SCHEMA_KEYS if tool.get(key)), None)
            if tool.get("name"):
                described = {"name": tool["name"], "description": tool.get("description") or ""}
                tools.append(described | {"parameters": as_dict(schema) or {"type": "object"}})
    return tools


def _guessed_tools(calls: Iterable[MessageCall]) -> list[Object]:
    properties: defaultdict[str, Object] = defaultdict(dict)
    for call in calls:
        properties[call.name] |= {name: _schema(value) for name, value in as_dict(call.arguments).items()}
    return [
        {"name": name, "parameters": {"type": "object", "properties": known}}
        for name, known in properties.items()
    ]


def _schema(value: Any) -> Object:
    schema: Object = {"type": _JSON_TYPES.get(type(value), "string")}
    if type(value) is list:
        schema["items"] = _schema(value[0]) if value else {}
    elif type(value) is dict:
        schema["properties"] = {name: _schema(part) for name, part in value.items()}
    return schema


def _is_chat_message(item: Any) -> bool:
    """Those go as they are, pictures and all."""
    if type(item) is not dict or not item.keys() <= _CHAT_KEYS:
        return False
    content, role = item.get("content"), item.get("role")
    parts = content if type(content) is list else []
    return (
        (role in ("system", "developer", "user", "assistant") or (role == "tool" and "tool_call_id" in item))
        and (content is None or type(content) in (str, list))
        and all(as_dict(part).get("type") in _CHAT_PARTS for part in parts)
        and all(
            "id" in call and type(as_dict(call.get("function")).get("arguments")) is str
            for call in objects(item.get("tool_calls"))
        )
    )


def _converted(messages: Iterable[Message]) -> list[Object]:
    converted: list[Object] = []
    unanswered: deque[str] = deque()
    spare_ids = (f"call_{number}" for number in count(1))
    for message in messages:
        if message.role == "assistant":
            # The Responses API has an item for each call of one turn.
            if not (converted and converted[-1]["role"] == "assistant" and message.calls):
                if not (message.text or message.calls):
                    continue
                converted.append({"role": "assistant", "content": message.text or None})
                unanswered.clear()
            for call in _chat_calls(message, spare_ids):
                converted[-1].setdefault("tool_calls", []).append(call)
                unanswered.append(call["id"])
            continue
        converted += [_reply(result, unanswered) for result in message.results]
        if message.text:
            converted.append(
                {"role": "system" if message.role == "system" else "user", "content": message.text}
            )
    return converted


def _reply(result: MessageResult, unanswered: deque[str]) -> Object:
    """Strict servers refuse a reply whose id no call has, and some tracers record just that."""
    content = as_text(result.content)
    if not unanswered:
        return {"role": "user", "content": content}
    call_id = result.id if result.id and result.id in unanswered else unanswered[0]
    unanswered.remove(call_id)
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _chat_calls(message: Message, spare_ids: Iterator[str]) -> Iterator[Object]:
    for call in message.calls:
        function = {"name": call.name, "arguments": as_text(call.arguments)}
        yield {"id": call.id or next(spare_ids), "type": "function", "function": function}
