"""One view of every provider's messages. All functions take decoded JSON of any shape, and never raise."""

import json
import re
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from backtrail.trace.framework_errors import refusal_in
from backtrail.trace.records import Rejection
from backtrail.trace.values import decode, encode, snapshot

Role = Literal["system", "user", "assistant", "tool"]


class MessageCall(Struct):
    id: str | None
    name: str
    arguments: Any


class MessageResult(Struct):
    id: str | None
    name: str | None
    content: Any
    is_error: bool = False


class Message(Struct):
    role: Role
    text: str = ""
    calls: list[MessageCall] = []
    results: list[MessageResult] = []


_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "bot", "chatbot", "tool-call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "tool-response", "observation"), "tool"),
}
_CALLS = {"tool_use", "tool_call", "tool-call", "function_call", "custom_tool_call"}
_RESULTS = {"tool_result", "tool-result", "tool-error", "tool_call_response"}
_RESULTS |= {"function_call_output", "custom_tool_call_output"}
_TEXTS = {"text", "input_text", "output_text", "refusal"}
# Items of OpenAI's Responses API that the model makes, but that ask nothing of the agent.
_ASIDES = {"reasoning", "web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"}
_ITEMS = _CALLS | _RESULTS | _ASIDES
# Gemini and Bedrock name a part by its only key.
_CALL_KEYS = ("function_call", "functionCall", "toolUse")
_RESULT_KEYS = ("function_response", "functionResponse", "toolResult")
_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "id")
_NAMES = ("name", "toolName", "tool_name", "function")
_BODIES = {"content", "parts", "tool_calls", "function_call", "value", "text"}
_ALTERNATIVES = ("choices", "candidates", "generations")
_MAX_WRAPPERS = 8
MAX_JSON_VALUES = 2_000_000


def read_message(item: Any) -> Message:
    """One item of a history."""
    message = Message("user")
    _add_item(message, item)
    return message


def read_reply(output: Any) -> Message:
    """What a model call returned: a whole response, one message, several, or plain text."""
    reply = Message("assistant")
    body = _reply_body(output)
    for item in body if type(body) is list else (body,):
        _add_item(reply, item)
    if body and not (reply.text or reply.calls or _is_message(body) or is_history(body)):
        reply.text = as_text(body)  # structured output
    reply.role = "assistant"
    return reply


def is_history(value: Any) -> bool:
    """Whether this is a list of messages. A few odd items among them do not count against it."""
    return type(value) is list and 2 * sum(map(_is_message, value)) > len(value)


def as_text(value: Any) -> str:
    if type(value) is str:
        return value
    try:
        return encode(value).decode()
    except (RecursionError, ValueError):
        return ""


def parse_embedded_json(value: Any) -> Any:
    """The object or array that a string holds as JSON; anything else as it is."""
    if type(value) is str and value.lstrip()[:1] in ("{", "[") and not has_too_many_values(value):
        try:
            return decode(value)
        except (RecursionError, ValueError):
            with suppress(RecursionError, ValueError):
                return decode(repaired(value))
    return value


def has_too_many_values(text: str | bytes) -> bool:
    """Decoded, each would take tens of times the memory that it takes as text."""
    if len(text) <= 2 * MAX_JSON_VALUES:
        return False
    return (text.count(",") if isinstance(text, str) else text.count(b",")) > MAX_JSON_VALUES


def repaired(text: str | bytes) -> bytes:
    """Strict JSON from what Python and JavaScript also write: NaN, or half of a surrogate pair."""
    return snapshot(json.loads(text))[0]


_ERROR = re.compile(r"\s*Error(?![a-z])[\s:!-]*|\s*ERROR\b[\s:!-]*")
_VARYING = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|<\w+:\w+>|[^\s,;()\[\]{}]+""")
_IDENTIFIES = re.compile(r"""(?<!\w)'|["<\d@]|^[A-Z]{6}\W?$""")
_KIND_CHARS = 80


def rejection_in(result: MessageResult) -> Rejection | None:
    """A reply flagged as an error, starting with "Error" or worded as a framework's refusal is one."""
    content = result.content
    if type(content) is str and (kind := refusal_in(content)):
        return Rejection(kind, content)
    opening = _ERROR.match(content) if type(content) is str else None
    if not (opening or result.is_error):
        return None
    reason = (content[opening.end() :] if opening else as_text(content or "")).strip() or "error"
    return Rejection(kind_of(reason), reason)


def kind_of(reason: str) -> str:
    """The reason's first line with numbers, ids and quoted values blanked, so that like refusals group."""
    line = reason.partition("\n")[0]
    # Cut between words: half of a personal value would get past the masking.
    words = line if len(line) <= 1000 else line[:1000].rpartition(" ")[0]
    kind = _VARYING.sub(lambda word: "#" if _IDENTIFIES.search(word[0]) else word[0], words)
    if len(kind) > _KIND_CHARS:
        kind = kind[: _KIND_CHARS + 1].rpartition(" ")[0]
    return kind.strip(" .") or "error"


def _is_pair(item: Any) -> bool:
    """LangChain's short form: `("user", "Hello")`."""
    return type(item) is list and len(item) == 2 and type(item[0]) is str and item[0] in _ROLES


def _is_message(item: Any) -> bool:
    if type(item) is not dict:
        return _is_pair(item)
    role, body = _unwrapped(item)
    if role:
        return not _BODIES.isdisjoint(body) or len(body) == 1
    return _string(item, ("type",)) in _ITEMS


def _unwrapped(item: dict[str, Any]) -> tuple[Role | None, dict[str, Any]]:
    """A message's role and fields, out of the envelopes that LangChain puts around them."""
    label = item.get("role")
    if type(label) is str and label in _ROLES:
        return _ROLES[label], item
    if item.get("from") == "function_call":  # ShareGPT
        calls = parse_embedded_json(item.get("value"))
        return "assistant", {"tool_calls": calls if type(calls) is list else [calls]}
    body = item.get("kwargs") or item.get("data")
    label = label or item.get("type") or item.get("from")
    if label == "constructor" and type(path := item.get("id")) is list and path:
        label = path[-1]
    if type(label) is not str:
        return None, item
    label = label.strip().lower().removesuffix("chunk").removesuffix("message").removeprefix("messagerole.")
    role = _ROLES.get(label)
    return role, body if role and type(body) is dict else item


def _add_item(message: Message, item: Any) -> None:
    if _is_pair(item):
        item = {"role": item[0], "content": item[1]}
    if type(item) is not dict:
        _add_part(message, item)
        return
    role, body = _unwrapped(item)
    if role or "parts" in body or "tool_calls" in body or ("content" in body and "type" not in body):
        message.role = role or message.role
        _add_body(message, body)
    else:
        _add_part(message, item)
        if message.calls or _string(item, ("type",)) in _ASIDES:
            message.role = "assistant"
    if message.results and message.role == "user":
        message.role = "tool"


def _add_body(message: Message, body: dict[str, Any]) -> None:
    content = _first(body, ("content", "parts", "text", "value", "refusal"))
    for part in content if type(content) is list else (content,):
        _add_part(message, part)
    if message.role == "tool" and not message.results:
        message.text = ""
        message.results.append(_result(body, content))
    elif not message.calls:  # LangChain lists them both among the parts and beside them
        calls = body.get("tool_calls") or body.get("toolCalls") or [body.get("function_call")]
        if type(calls) is list:
            message.calls += [_call(call) for call in calls if type(call) is dict]


def _add_part(message: Message, part: Any) -> None:
    if type(part) is dict:
        kind = _string(part, ("type",))
        if kind in _CALLS:
            message.calls.append(_call(part))
        elif kind in _RESULTS:
            content = _first(part, ("content", "response", "result", "output", "error"))
            message.results.append(_result(part, content))
        elif kind is None and type(call := _first(part, _CALL_KEYS)) is dict:
            message.calls.append(_call(call))
        elif kind is None and type(result := _first(part, _RESULT_KEYS)) is dict:
            message.results.append(_result(result, _first(result, ("response", "content"))))
        part = _text_of(part)
    if part and type(part) is str:
        message.text = f"{message.text}\n{part}" if message.text else part


def _text_of(part: Any) -> str | None:
    if type(part) is not dict or part.get("thought"):
        return None
    kind = _string(part, ("type",))
    if kind is None:
        return _string(part, ("text",))
    return _string(part, ("text", "content", "refusal")) if kind in _TEXTS else None


def _call(call: dict[str, Any]) -> MessageCall:
    inner = call.get("function") or call.get("custom")
    if type(inner) is not dict:
        inner = call
    arguments = parse_embedded_json(_first(inner, ("arguments", "input", "args")))
    if arguments is None or arguments == "":
        arguments = {}
    return MessageCall(_string(call, _IDS), _string(inner, _NAMES) or "unknown", arguments)


def _result(holder: dict[str, Any], content: Any) -> MessageResult:
    error = holder.get("error")  # a flag, or the reason
    if not content and type(error) in (str, dict):
        content = error.get("message", error) if type(error) is dict else error
    failed = bool(error or holder.get("is_error") or holder.get("isError"))
    failed = failed or holder.get("status") == "error" or holder.get("type") == "tool-error"
    if type(content) is dict and content.keys() == {"type", "value"}:  # Vercel's tagged output
        failed = failed or content["type"] in ("error-text", "error-json")
        content = content["value"]
    if type(content) is list and content and all(map(_is_text_block, content)):
        content = "\n".join(_text_of(block) or "" for block in content)
    call_id = _string(holder, _IDS)
    if call_id is None and type(ids := holder.get("tool_call_ids")) is list and ids:
        call_id = as_text(ids[0])
    return MessageResult(call_id, _string(holder, _NAMES), parse_embedded_json(content), failed)


def _is_text_block(block: Any) -> bool:
    return _text_of(block) is not None and ("type" in block or len(block) == 1)


def _reply_body(output: Any) -> Any:
    """The message or messages inside a response."""
    for _ in range(_MAX_WRAPPERS):
        if type(output) is list and output and type(output[0]) is list and not _is_pair(output[0]):
            output = output[0]
        elif type(output) is list and output and type(output[0]) is dict and "message" in output[0]:
            output = output[0]["message"]
        elif type(output) is not dict or "role" in output:
            break
        elif (inner := _inside(output)) is not None:
            output = inner
        else:
            break
    return output


def _inside(response: dict[str, Any]) -> Any:
    choices = _first(response, _ALTERNATIVES)
    if type(choices) is list and choices:
        return choices[0]
    for key in ("message", "output", "content"):
        inner = response.get(key)
        if _is_message(inner) or is_history(inner) or (type(inner) is dict and "message" in inner):
            return inner
    return response.get("response") if "done" in response else None  # Ollama's `generate`


def _first(holder: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := holder.get(key)) is not None:
            return value
    return None


def _string(holder: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if type(value := holder.get(key)) is str:
            return value
    return None
