"""Rewrites a recorded request, in any provider's format, as a request to OpenAI's chat API."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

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
SAMPLING = ("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs")
_AS_THEY_ARE = (
    *(
        *SAMPLING,
        "seed",
        "stop",
        "max_tokens",
        "max_completion_tokens",
        "response_format",
        "reasoning_effort",
    ),
    *("verbosity", "web_search_options", "functions", "function_call"),
)
_RENAMED = {"stop_sequences": "stop", "max_output_tokens": "max_completion_tokens"}
# These shape the reply, and the chat API has nothing like them.
_NO_EQUIVALENT = (
    *("thinking", "top_k", "mcp_servers", "conversation", "previous_response_id", "response_schema"),
    *("thinking_config", "tool_config", "toolConfig", "generation_config", "generationConfig"),
)
_REASONING_MODEL = re.compile(r"(?:^|/)(?:o\d|gpt-[5-9])(?!.*chat)")
_CHAT_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "refusal", "function_call"}
_CHAT_PARTS = {"text", "image_url", "input_audio", "file"}
_ATTACHMENTS = {"image", "input_image", "image_url", "document", "file", "input_file", "input_audio", "blob"}
_ATTACHMENT_KEYS = {"inline_data", "inlineData", "file_data", "fileData", "image", "document"}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")
_JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}


class ChatRequest(NamedTuple):
    body: Object  # without `model`
    lost: list[str]  # what the recorded request had and this one lacks


def split_request(context: Any, request: Any) -> tuple[list[Any], Object]:
    """Return a model call's messages, its system prompt first, and its other parameters."""
    request = as_dict(request)
    if type(context) is dict:  # all the arguments of a decorated function
        request = context | request
        context = next((part for part in context.values() if is_history(part)), as_text(context))
    items = context if type(context) is list else [context]
    if system := request.get("system") or request.get("instructions"):
        items = [{"role": "system", "content": system}, *items]
    return items, request


def chat_request(items: list[Any], request: Object) -> ChatRequest:
    lost = [name for name in _NO_EQUIVALENT if request.get(name) not in (None, {"type": "disabled"}, [], {})]
    body = {key: request[key] for key in _AS_THEY_ARE if request.get(key) is not None}
    body |= {new: request[old] for old, new in _RENAMED.items() if request.get(old)}
    body |= _output_options(request)
    body["messages"] = items if all(map(_is_chat_message, items)) else _converted(items, lost)
    if tools := list(_tools(request, lost)):
        body |= {"tools": tools} | _tool_options(request, lost)
    return ChatRequest(body, list(dict.fromkeys(lost)))


def previous_response(request: Object) -> str | None:
    """Return the id of the response whose history the provider keeps for this request."""
    return as_text(earlier) if (earlier := request.get("previous_response_id")) else None


def continued(
    earlier: list[Any], reply: Message, items: list[Any], request: Object
) -> tuple[list[Any], Object]:
    """Write out the history that `previous_response_id` stands for. New instructions replace the old."""
    system = items[:1] if _starts_with_system(items) else []
    history = earlier[1:] if system and _starts_with_system(earlier) else earlier
    return [*system, *history, chat_message(reply), *items[len(system) :]], request | {
        "previous_response_id": None
    }


def system_text(messages: list[Any]) -> str | None:
    return read_message(messages[0]).text if _starts_with_system(messages) else None


def with_system(messages: list[Object], text: str) -> list[Object]:
    return [{"role": "system", "content": text}, *messages[_starts_with_system(messages) :]]


def chat_message(reply: Message) -> Object:
    message: Object = {"role": "assistant", "content": reply.text or None}
    return (
        message | {"tool_calls": [_chat_call(call, call.id) for call in reply.calls]}
        if reply.calls
        else message
    )


def tool_message(call_id: str | None, content: str) -> Object:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def json_format(name: str, schema: Any, **options: Any) -> Object:
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema, **options}}


def guessed_tools(calls: Iterable[MessageCall]) -> list[Object]:
    """Return definitions that fit these calls, for a run that did not record the real ones."""
    properties: defaultdict[str, Object] = defaultdict(dict)
    for call in calls:
        properties[call.name] |= {name: _schema(value) for name, value in as_dict(call.arguments).items()}
    return [
        {
            "type": "function",
            "function": {"name": name, "parameters": {"type": "object", "properties": known}},
        }
        for name, known in properties.items()
    ]


def with_valid_tools(body: Object) -> Object:
    """Give each tool's schema `properties`, without which OpenAI refuses it."""

    def valid(function: Object) -> Object:
        return function | {
            "parameters": {"type": "object", "properties": {}} | as_dict(function.get("parameters"))
        }

    tools = [tool | {"function": valid(as_dict(tool.get("function")))} for tool in objects(body.get("tools"))]
    return body | {"tools": tools} if tools else body


def refused_by(model: str, body: Object) -> list[str]:
    """Return the parameters that OpenAI's reasoning models are known to refuse, if this is one."""
    effort = body.get("reasoning_effort") or as_dict(body.get("reasoning")).get("effort")
    if not _REASONING_MODEL.search(model):
        return []
    return [name for name in ("max_tokens", *(() if effort == "none" else SAMPLING)) if name in body]


def without(body: Object, names: Iterable[str]) -> Object:
    """Leave parameters out. A refused `max_tokens` goes under its newer name instead."""
    body = dict(body)
    for name in names:
        if (value := body.pop(name, None)) and name == "max_tokens":
            body["max_completion_tokens"] = value
    return body


def _starts_with_system(items: list[Any]) -> bool:
    return bool(items) and read_message(items[0]).role == "system"


def _output_options(request: Object) -> Object:
    """Translate the output format and the effort of OpenAI's Responses API and of Anthropic."""
    text, config = as_dict(request.get("text")), as_dict(request.get("output_config"))
    form = dict(as_dict(text.get("format") or config.get("format") or request.get("output_format")))
    if form.get("type") == "json_schema":
        del form["type"]
        form = json_format(form.pop("name", "output"), form.pop("schema", {}), **form)
    options = {
        "response_format": form,
        "verbosity": text.get("verbosity"),
        "reasoning_effort": as_dict(request.get("reasoning")).get("effort") or config.get("effort"),
    }
    return {name: value for name, value in options.items() if value}


def _tools(request: Object, lost: list[str]) -> Iterator[Object]:
    for entry in objects(parse_embedded_json(request.get("tools"))):
        declared = objects(entry.get("function_declarations") or entry.get("functionDeclarations"))
        for tool in declared or [as_dict(entry.get("function")) or entry]:
            schema = next((parse_embedded_json(tool[key]) for key in _SCHEMA_KEYS if tool.get(key)), None)
            if tool.get("name") and (schema or tool.get("type", "function") == "function"):
                kept = {
                    key: tool[key] for key in ("name", "description", "strict") if tool.get(key) is not None
                }
                yield {"type": "function", "function": kept | {"parameters": as_dict(schema)}}
            else:  # the provider runs it, or it takes free text
                lost.append(f"the tool {tool.get('name') or tool.get('type') or next(iter(tool), '')}")


def _tool_options(request: Object, lost: list[str]) -> Object:
    options, choice = {}, parse_embedded_json(request.get("tool_choice"))
    details = as_dict(choice)
    if (parallel := request.get("parallel_tool_calls")) is not None:
        options["parallel_tool_calls"] = parallel
    elif details.get("disable_parallel_tool_use"):
        options["parallel_tool_calls"] = False
    if name := as_dict(details.get("function")).get("name") or details.get("name"):
        options["tool_choice"] = {"type": "function", "function": {"name": name}}
    elif "allowed_tools" in details:  # in the chat API's own form
        options["tool_choice"] = choice
    elif mode := _TOOL_CHOICES.get(as_text(details.get("type", choice))):
        options["tool_choice"] = mode
    elif choice:
        lost.append("tool_choice")
    return options


def _schema(value: Any) -> Object:
    schema: Object = {"type": _JSON_TYPES.get(type(value), "string")}
    if type(value) is list:
        schema["items"] = _schema(value[0]) if value else {}
    elif type(value) is dict:
        schema["properties"] = {name: _schema(part) for name, part in value.items()}
    return schema


def _is_chat_message(item: Any) -> bool:
    """Return whether the message can be sent as it is."""
    if type(item) is not dict or not item.keys() <= _CHAT_KEYS:
        return False
    content, role = item.get("content"), item.get("role")
    parts = content if type(content) is list else []
    return (
        (role in ("system", "developer", "user", "assistant") or (role == "tool" and "tool_call_id" in item))
        and (content is None or type(content) in (str, list))
        and all(as_dict(part).get("type") in _CHAT_PARTS and "cache_control" not in part for part in parts)
        and all(
            call.get("id") and type(as_dict(call.get("function")).get("arguments")) is str
            for call in objects(item.get("tool_calls"))
        )
    )


def _converted(items: list[Any], lost: list[str]) -> list[Object]:
    converted: list[Object] = []
    unanswered: deque[str] = deque()
    spare_ids = (f"call_{number}" for number in count(1))
    for item in items:
        message = read_message(item)
        if message.role == "assistant":
            # The Responses API has an item for each call of one turn.
            if not (converted and converted[-1]["role"] == "assistant" and message.calls):
                if not (message.text or message.calls):
                    continue
                converted.append({"role": "assistant", "content": message.text or None})
                unanswered.clear()
            for call in message.calls:
                unanswered.append(call.id or next(spare_ids))
                converted[-1].setdefault("tool_calls", []).append(_chat_call(call, unanswered[-1]))
            continue
        converted += [_tool_reply(result, unanswered) for result in message.results]
        content: Any = message.text
        if pictures := list(_pictures(item, lost)):
            content = [{"type": "text", "text": content}, *pictures] if content else pictures
        if content:
            converted.append({"role": "system" if message.role == "system" else "user", "content": content})
    return converted


def _pictures(item: Any, lost: list[str]) -> Iterator[Object]:
    """Yield a message's pictures. Any other attachment, and any inside a tool's reply, is lost."""
    item = as_dict(item)
    for part in objects(item.get("content") or item.get("parts")):
        source, address = as_dict(part.get("source")), part.get("image_url")
        if part.get("type") == "image" and source.get("type") in ("base64", "url"):
            address = source.get("url") or f"data:{source.get('media_type')};base64,{source.get('data')}"
        if address:
            yield {"type": "image_url", "image_url": as_dict(address) or {"url": address}}
        elif any(map(_is_attachment, (part, *objects(part.get("content"))))):
            lost.append("an attachment")
    if any(map(_is_attachment, objects(item.get("output")))):
        lost.append("an attachment")


def _is_attachment(part: Object) -> bool:
    return as_text(part.get("type")) in _ATTACHMENTS or any(map(part.get, _ATTACHMENT_KEYS))


def _tool_reply(result: MessageResult, unanswered: deque[str]) -> Object:
    """Strict servers refuse a reply whose id matches no call, and some tracers record such replies."""
    content = as_text(result.content)
    if not unanswered:
        return {"role": "user", "content": content}
    call_id = result.id if result.id and result.id in unanswered else unanswered[0]
    unanswered.remove(call_id)
    return tool_message(call_id, content)


def _chat_call(call: MessageCall, call_id: str | None) -> Object:
    function = {"name": call.name, "arguments": as_text(call.arguments)}
    return {"id": call_id, "type": "function", "function": function}
