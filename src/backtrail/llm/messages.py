"""Reads the messages of every provider. All functions take decoded JSON of any shape, and never raise."""

import ast
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from backtrail.trace.values import as_dict, decode, encode, objects, snapshot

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
    # Calls that the provider runs itself, such as a web search. They ask nothing of the agent.
    hosted_calls: list[MessageCall] = []
    hosted_results: list[MessageResult] = []
    system: str = ""  # a system prompt inside a user's message, as Pydantic AI writes it


_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "bot", "chatbot", "tool-call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "tool-response", "observation"), "tool"),
}
# Types of parts, and of items of OpenAI's Responses API. Any other `*_call` is a call too: see `_is_call`.
_CALLS = {"tool_use", "tool_call", "tool-call", "function_call", "mcp_approval_request"}
_HOSTED_CALLS = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call"),
    *("clock_call", "program", "server_tool_use", "mcp_tool_use", "server_tool_call", "builtin-tool-call"),
}
_FAILED_RESULTS = {"tool-error", "retry-prompt"}
_RESULTS = {
    *("tool_result", "tool-result", "tool-return", "tool_call_response", "tool_search_output"),
    *("mcp_approval_response", *_FAILED_RESULTS),
}
_HOSTED_RESULTS = {"clock_call_output", "program_output", "builtin-tool-return"}
_TEXTS = {"text", "input_text", "output_text", "refusal", "incomplete_text", "text-content"}
# Items of the Responses API that are neither text nor calls: those that the model makes, and the rest.
_MODEL_ITEMS = {"reasoning", "mcp_list_tools"}
_OTHER_ITEMS = {
    *("reasoning_deadline", "current_time_reminder", "additional_tools", "configuration_update"),
    *("compaction", "compaction_trigger", "item_reference"),
}
_ARGUMENTS = ("arguments", "input", "args")
_OUTPUTS = ("content", "response", "result", "results", "output", "outputs", "tools", "value")
_NOT_ARGUMENTS = {"type", "id", "call_id", "status", "execution", "caller", "created_by", "error", *_OUTPUTS}
_FAILURES = ("error", "failed", "denied", "retried")
_MCP_KEYS = {"content", "structuredContent", "structured_content", "_meta", "meta", "resultType"}
_LONGEST_LITERAL = 20_000
# Gemini and Bedrock name a part by its only key.
_CALL_KEYS = ("function_call", "functionCall", "toolUse")
_RESULT_KEYS = ("function_response", "functionResponse", "toolResult")
_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "callId", "id")
_NAMES = ("name", "toolName", "tool_name", "function")
_BODIES = {"content", "parts", "tool_calls", "function_call", "value", "text"}
_ALTERNATIVES = ("choices", "candidates", "generations")
_RESPONSES = ("response", "chat.completion")
_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systemInstruction", "system_prompt")
_MAX_WRAPPERS = 8
MAX_JSON_VALUES = 2_000_000


def read_message(item: Any) -> Message:
    """Read one item of a conversation history."""
    message = Message("user")
    _add_item(message, item)
    return message


def read_reply(output: Any) -> Message:
    """Read what a model call returned: a whole response, one message, several, or plain text."""
    reply = Message("assistant")
    body = _reply_body(output)
    for item in body if type(body) is list else (body,):
        _add_item(reply, item)
    is_empty = not (reply.text or reply.calls or reply.hosted_calls)
    if body and is_empty and not (_is_message(body) or is_history(body)):
        reply.text = as_text(body)  # structured output
    if reply.hosted_calls:  # some of their results look like those of the agent's own tools
        reply.hosted_results += reply.results
    reply.role = "assistant"
    return reply


def read_result(holder: dict[str, Any], content: Any) -> MessageResult:
    """Read a tool's result from its content and the message or part that holds it."""
    error = holder.get("error")  # a flag, or the reason
    if not content and type(error) in (str, dict):
        content = error.get("message", error) if type(error) is dict else error
    failed = bool(error) or _is_flagged(holder) or _kind(holder) in _FAILED_RESULTS
    if type(content) is dict and content.keys() == {"type", "value"}:  # Vercel's tagged output
        failed = failed or content["type"] in ("error-text", "error-json", "execution-denied")
        content = content["value"]
    content = _without_blocks(content)
    if is_mcp_result(content):
        failed = failed or _is_flagged(content)
        content = mcp_content(content)
    elif type(content) is dict and str(content.get("type")).endswith("_tool_result_error"):
        failed, content = True, content.get("error_code")
    call_id = _string(holder, _IDS)
    if call_id is None and type(ids := holder.get("tool_call_ids")) is list and ids:
        call_id = as_text(ids[0])
    return MessageResult(call_id, _string(holder, _NAMES), content, failed)


def system_prompt_in(messages: Iterable[Message], requests: Iterable[Any]) -> str:
    """Return the system prompt: from the start of a history, and from the parameters beside it."""
    stated = (_first(as_dict(request), _SYSTEM_KEYS) for request in requests)
    texts = [read_message({"role": "system", "content": each}).text for each in stated if each]
    for message in messages:
        texts.append(message.text if message.role == "system" else message.system)
        if message.role != "system":
            break
    return "\n".join(filter(None, texts))


def prompt_in(value: Any) -> str:
    """Return the user's words in a model's input that is not a history: its longest text."""
    if _is_message(value):
        return read_message(value).text
    parts = (
        [part for key, part in value.items() if key not in _SYSTEM_KEYS] if type(value) is dict else [value]
    )
    return max((part for part in parts if type(part) is str), key=len, default="")


def is_mcp_result(value: Any) -> bool:
    """Return whether this is the result of an MCP tool call, as sent or as the Python SDK dumps it."""
    if type(value) is not dict:
        return False
    blocks = value.get("content")
    if type(blocks) is not list or not all("type" in as_dict(block) for block in blocks):
        return value.get("isError") is True
    return "isError" in value or "is_error" in value or (bool(blocks) and value.keys() <= _MCP_KEYS)


def mcp_content(result: dict[str, Any]) -> Any:
    """Return what an MCP result says: its structured content, or else the content of its blocks."""
    structured = None if _is_flagged(result) else _first(result, ("structuredContent", "structured_content"))
    if type(structured) is dict and structured.keys() == {"result"}:  # servers wrap what is not an object
        return parse_embedded_json(structured["result"])
    return structured or _without_blocks(result.get("content", result))


def is_history(value: Any) -> bool:
    """Return whether this is a list of messages. It may hold a few other items."""
    return type(value) is list and 2 * sum(map(_is_message, value)) > len(value)


def as_text(value: Any) -> str:
    if type(value) is str:
        return value
    try:
        return encode(value).decode()
    except (RecursionError, ValueError):
        return ""


def parse_embedded_json(value: Any) -> Any:
    """Return the object or array that a string holds as JSON, and any other value unchanged."""
    if type(value) is str and value.lstrip()[:1] in ("{", "[") and not has_too_many_values(value):
        try:
            return decode(value)
        except (RecursionError, ValueError):
            with suppress(RecursionError, ValueError):
                return decode(repaired(value))
    return value


def has_too_many_values(text: str) -> bool:
    """Return whether this JSON is too large to decode: values take far more memory than their text."""
    if len(text) <= MAX_JSON_VALUES:
        return False
    return text.count(",") + text.count("[") + 2 * text.count("{") > MAX_JSON_VALUES


def repaired(text: str | bytes) -> bytes:
    """Return strict JSON for text with NaN or half of a surrogate pair, as Python and JavaScript write."""
    return snapshot(json.loads(text))[0]


def _is_pair(item: Any) -> bool:
    """Return whether this is LangChain's short form of a message: `("user", "Hello")`."""
    return type(item) is list and len(item) == 2 and type(item[0]) is str and item[0] in _ROLES


def _is_message(item: Any) -> bool:
    if type(item) is not dict:
        return _is_pair(item)
    role, body = _unwrapped(item)
    if role:
        return not _BODIES.isdisjoint(body) or len(body) == 1
    kind = _kind(item) or ""
    return kind in _MODEL_ITEMS or kind in _OTHER_ITEMS or _is_call(kind, item) or _is_result(kind, item)


def _unwrapped(item: dict[str, Any]) -> tuple[Role | None, dict[str, Any]]:
    """Return a message's role and fields, without the envelopes that LangChain puts around them."""
    label = item.get("role")
    if type(label) is str and label in _ROLES:
        return _ROLES[label], item
    if "parts" in item and item.get("kind") in ("request", "response"):  # Pydantic AI
        return "user" if item["kind"] == "request" else "assistant", item
    if "function_call" in (label, item.get("from")):  # ShareGPT
        calls = parse_embedded_json(item.get("value", item.get("content")))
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
        if message.calls or message.hosted_calls or message.hosted_results or _kind(item) in _MODEL_ITEMS:
            message.role = "assistant"
        elif _kind(item) in _OTHER_ITEMS:
            message.role = "system"
    if message.role == "user" and message.results:
        message.role = "tool"
    elif message.role == "user" and message.system and not message.text:
        message.role, message.text, message.system = "system", message.system, ""


def _add_body(message: Message, body: dict[str, Any]) -> None:
    content = _first(body, ("content", "parts", "text", "value", "refusal"))
    earlier_calls = len(message.calls)
    for part in content if type(content) is list else (content,):
        _add_part(message, part)
    if message.role == "tool" and not message.results:
        message.text = ""
        message.results.append(read_result(body, content))
    elif len(message.calls) == earlier_calls:  # LangChain lists them both among the parts and beside them
        calls = body.get("tool_calls") or body.get("toolCalls") or [body.get("function_call")]
        message.calls += map(_call, objects(calls))


def _add_part(message: Message, part: Any) -> None:
    if type(part) is dict:
        kind = _kind(part)
        if kind is None:
            _add_untyped_part(message, part)
        elif kind not in _TEXTS:
            _add_typed_part(message, kind, part)
        part = _text_of(part)
    if part and type(part) is str:
        if "<tool_" in part:
            part = _without_tagged_calls(message, part)
        message.text = f"{message.text}\n{part}" if message.text and part else message.text or part


def _add_untyped_part(message: Message, part: dict[str, Any]) -> None:
    if type(call := _first(part, _CALL_KEYS)) is dict:
        (message.hosted_calls if _is_hosted(call) else message.calls).append(_call(call))
    elif type(result := _first(part, _RESULT_KEYS)) is dict:
        response = _first(result, ("response", "content"))
        error = as_dict(response).get("error")  # Gemini's documented way to report a failure
        read = read_result(result | {"error": error}, None) if error else read_result(result, response)
        (message.hosted_results if message.hosted_calls else message.results).append(read)
    elif type(code := _first(part, ("executableCode", "executable_code"))) is dict:
        message.hosted_calls.append(MessageCall(None, "code_execution", code))
    elif type(result := _first(part, ("codeExecutionResult", "code_execution_result"))) is dict:
        failed = result.get("outcome") not in (None, "OUTCOME_OK")
        message.hosted_results.append(MessageResult(None, None, result.get("output"), failed))


def _add_typed_part(message: Message, kind: str, part: dict[str, Any]) -> None:
    if kind == "user-prompt" or (kind in ("retry-prompt", "retry-feedback") and not part.get("tool_name")):
        content = part.get("content")
        for inner in content if type(content) is list else (content,):
            _add_part(message, inner if type(inner) is str else _text_of(inner))
    elif kind == "system-prompt":
        message.system = f"{message.system}\n{as_text(part.get('content'))}".strip()
    elif _is_result(kind, part):
        if "approval_request_id" in part:
            denied = not part.get("approve")
            result = MessageResult(as_text(part["approval_request_id"]), None, part.get("reason"), denied)
        else:
            result = read_result(part, _first(part, _OUTPUTS))
        hosted = kind in _HOSTED_RESULTS or kind.endswith("_tool_result") or _is_hosted(part)
        (message.hosted_results if hosted else message.results).append(result)
    elif _is_call(kind, part) and (kind in _HOSTED_CALLS or _is_hosted(part)):
        message.hosted_calls.append(_call(part))
        if "call_id" not in part and not part.keys().isdisjoint(
            ("status", "output", "error")
        ):  # the same item holds the result
            message.hosted_results.append(read_result(part, _first(part, _OUTPUTS)))
    elif _is_call(kind, part):
        written = parse_embedded_json(part.get("value"))  # LLaMA-Factory keeps the calls there, as JSON
        message.calls += map(_call, objects(written) or [as_dict(written) or part])


def _is_call(kind: str, part: dict[str, Any]) -> bool:
    """Return whether a part is a call. The Responses API keeps gaining types, all named `*_call`."""
    if kind in _CALLS or (kind in _HOSTED_CALLS and kind != "program"):
        return True
    if kind.endswith("_call"):  # without an id it may be the user's own data, such as a "phone_call"
        return kind != "invalid_tool_call" and not part.keys().isdisjoint(("call_id", "id", "arguments"))
    return "call_id" in part and not _is_result(kind, part)


def _is_result(kind: str, part: dict[str, Any]) -> bool:
    if kind in _RESULTS or kind in _HOSTED_RESULTS:
        return True
    return kind.endswith(("_call_output", "_call_result", "_tool_result")) or (
        "call_id" in part and kind.endswith(("_output", "_result"))
    )


def _is_hosted(part: dict[str, Any]) -> bool:
    return (
        part.get("execution") == "server"
        or True in (part.get("builtin"), part.get("providerExecuted"))
        or part.get("type") == "server_tool_use"
        or as_dict(part.get("environment")).get("type") == "container_reference"
    )


def _is_flagged(result: dict[str, Any]) -> bool:
    flagged = result.get("is_error") or result.get("isError")
    return bool(flagged) or result.get("status") in _FAILURES or result.get("outcome") in _FAILURES


def _without_tagged_calls(message: Message, text: str) -> str:
    """Move Hermes-style `<tool_call>` and `<tool_response>` blocks from the text into the message."""
    if message.role == "assistant":
        tag = "tool_call"
    elif message.role != "system" and text.lstrip().startswith("<tool_response>"):
        tag = "tool_response"
    else:
        return text  # a prompt that explains the tags
    rest, *blocks = text.split(f"<{tag}>")
    kept = [rest]
    for block in blocks:
        inner, _, after = block.partition(f"</{tag}>")
        value = _json_or_literal(inner.strip())
        fields = as_dict(value)
        if tag == "tool_response":
            named = "name" in fields and "content" in fields
            message.results.append(
                read_result(fields, fields["content"]) if named else read_result({}, value)
            )
        elif "name" in fields:
            message.calls.append(_call(fields))
        else:
            after = f"<{tag}>{block}"
        kept.append(after)
    return "".join(kept).strip()


def _json_or_literal(text: str) -> Any:
    """Parse JSON, or the Python literal that some data sets have in its place."""
    value = parse_embedded_json(text)
    if value is text and text.startswith("{'") and len(text) < _LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return decode(snapshot(ast.literal_eval(text))[0])
    return value


def _kind(part: dict[str, Any]) -> str | None:
    return _string(part, ("type", "part_kind"))


def _text_of(part: Any) -> str | None:
    if type(part) is not dict or part.get("thought"):
        return None
    kind = _kind(part)
    if kind is None:
        return _string(part, ("text",))
    return _string(part, ("text", "content", "refusal", "value")) if kind in _TEXTS else None


def _call(call: dict[str, Any]) -> MessageCall:
    inner = call.get("function") or call.get("custom")
    if type(inner) is not dict:
        inner = call
    name, kind = _string(inner, _NAMES), _kind(call)
    arguments = _first(inner, _ARGUMENTS)
    if name is None and kind and kind not in _CALLS and kind != "function":
        # A built-in tool is named by its item's type, and its arguments are the item's own fields.
        name = kind.removesuffix("_call")
        if arguments is None:
            arguments = _first(call, ("action", "operation")) or {
                key: value for key, value in call.items() if key not in _NOT_ARGUMENTS and value is not None
            }
    if arguments is None or arguments == "":
        arguments = {}
    return MessageCall(_string(call, _IDS), name or "unknown", parse_embedded_json(arguments))


def _without_blocks(content: Any) -> Any:
    """Return a result's text or JSON, without the content blocks around it."""
    if type(content) is dict and content.get("type") == "input_text":
        content = [content]
    if type(content) is list and content:
        if all(map(_is_text_block, content)):
            content = "\n".join(_text_of(block) or "" for block in content)
        elif len(content) == 1 and as_dict(content[0]).keys() == {"json"}:  # Bedrock
            content = content[0]["json"]
    return parse_embedded_json(content)


def _is_text_block(block: Any) -> bool:
    return _text_of(block) is not None and ("type" in block or len(block) == 1)


def _reply_body(output: Any) -> Any:
    """Return the message or messages inside a response."""
    for _ in range(_MAX_WRAPPERS):
        if type(output) is list and output and type(output[0]) is list and not _is_pair(output[0]):
            output = output[0]
        elif type(output) is list and output and type(output[0]) is dict and "message" in output[0]:
            output = output[0]["message"]
        elif type(output) is list and len(output) == 1 and as_dict(output[0]).get("object") in _RESPONSES:
            output = output[0]  # the Agents SDK records a streamed reply so
        elif type(output) is not dict or "role" in output:
            break
        elif (inner := _inside(output)) is not None:
            output = inner
        else:
            break
    return output


def _inside(response: dict[str, Any]) -> Any:
    if response.get("object") == "response":  # its items may all be of types that we do not know
        return response.get("output") or []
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
