"""Reads the parts of a message: its text, calls and results."""

from typing import Any

from backtrail.llm.messages.fields import ID_KEYS, NAME_KEYS, TEXTS, first_of, string_of, text_of, type_of
from backtrail.llm.messages.json_text import as_text, json_or_literal, parse_embedded_json
from backtrail.llm.messages.results import FAILED_RESULTS, read_result
from backtrail.llm.messages.shapes import Message, MessageCall, MessageResult
from backtrail.trace.values import as_dict, objects

# Types of parts, and of items of OpenAI's Responses API. Any other `*_call` is a call too: see `is_call`.
_CALLS = {"tool_use", "tool_call", "tool-call", "function_call", "mcp_approval_request"}
_HOSTED_CALLS = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call"),
    *("clock_call", "program", "server_tool_use", "mcp_tool_use", "server_tool_call", "builtin-tool-call"),
}
_RESULTS = {
    *("tool_result", "tool-result", "tool-return", "tool_call_response", "tool_search_output"),
    *("mcp_approval_response", *FAILED_RESULTS),
}
_HOSTED_RESULTS = {"clock_call_output", "program_output", "builtin-tool-return"}
_ARGUMENTS = ("arguments", "input", "args")
_OUTPUTS = ("content", "response", "result", "results", "output", "outputs", "tools", "value")
_NOT_ARGUMENTS = {"type", "id", "call_id", "status", "execution", "caller", "created_by", "error", *_OUTPUTS}
# Gemini and Bedrock name a part by its only key.
_CALL_KEYS = ("function_call", "functionCall", "toolUse")
_RESULT_KEYS = ("function_response", "functionResponse", "toolResult")


def add_part(message: Message, part: Any) -> None:
    if type(part) is dict:
        kind = type_of(part)
        if kind is None:
            _add_untyped_part(message, part)
        elif kind not in TEXTS:
            _add_typed_part(message, kind, part)
        part = text_of(part)
    if part and type(part) is str:
        if "<tool_" in part:
            part = _without_tagged_calls(message, part)
        message.text = f"{message.text}\n{part}" if message.text and part else message.text or part


def _add_untyped_part(message: Message, part: dict[str, Any]) -> None:
    if type(call := first_of(part, _CALL_KEYS)) is dict:
        (message.hosted_calls if _is_hosted(call) else message.calls).append(read_call(call))
    elif type(result := first_of(part, _RESULT_KEYS)) is dict:
        response = first_of(result, ("response", "content"))
        error = as_dict(response).get("error")  # Gemini's documented way to report a failure
        read = read_result(result | {"error": error}, None) if error else read_result(result, response)
        (message.hosted_results if message.hosted_calls else message.results).append(read)
    elif type(code := first_of(part, ("executableCode", "executable_code"))) is dict:
        message.hosted_calls.append(MessageCall(None, "code_execution", code))
    elif type(result := first_of(part, ("codeExecutionResult", "code_execution_result"))) is dict:
        failed = result.get("outcome") not in (None, "OUTCOME_OK")
        message.hosted_results.append(MessageResult(None, None, result.get("output"), failed))


def _add_typed_part(message: Message, kind: str, part: dict[str, Any]) -> None:
    if kind == "user-prompt" or (kind in ("retry-prompt", "retry-feedback") and not part.get("tool_name")):
        content = part.get("content")
        for inner in content if type(content) is list else (content,):
            add_part(message, inner if type(inner) is str else text_of(inner))
    elif kind == "system-prompt":
        message.system = f"{message.system}\n{as_text(part.get('content'))}".strip()
    elif is_result(kind, part):
        if "approval_request_id" in part:
            denied = not part.get("approve")
            result = MessageResult(as_text(part["approval_request_id"]), None, part.get("reason"), denied)
        else:
            result = read_result(part, first_of(part, _OUTPUTS))
        hosted = kind in _HOSTED_RESULTS or kind.endswith("_tool_result") or _is_hosted(part)
        (message.hosted_results if hosted else message.results).append(result)
    elif is_call(kind, part) and (kind in _HOSTED_CALLS or _is_hosted(part)):
        message.hosted_calls.append(read_call(part))
        if "call_id" not in part and not part.keys().isdisjoint(
            ("status", "output", "error")
        ):  # the same item holds the result
            message.hosted_results.append(read_result(part, first_of(part, _OUTPUTS)))
    elif is_call(kind, part):
        written = parse_embedded_json(part.get("value"))  # LLaMA-Factory keeps the calls there, as JSON
        message.calls += map(read_call, objects(written) or [as_dict(written) or part])


def is_call(kind: str, part: dict[str, Any]) -> bool:
    """Return whether a part is a call. The Responses API keeps gaining types, all named `*_call`."""
    if kind in _CALLS or (kind in _HOSTED_CALLS and kind != "program"):
        return True
    if kind.endswith("_call"):  # without an id it may be the user's own data, such as a "phone_call"
        return kind != "invalid_tool_call" and not part.keys().isdisjoint(("call_id", "id", "arguments"))
    return "call_id" in part and not is_result(kind, part)


def is_result(kind: str, part: dict[str, Any]) -> bool:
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
        value = json_or_literal(inner.strip())
        fields = as_dict(value)
        if tag == "tool_response":
            named = "name" in fields and "content" in fields
            message.results.append(
                read_result(fields, fields["content"]) if named else read_result({}, value)
            )
        elif "name" in fields:
            message.calls.append(read_call(fields))
        else:
            after = f"<{tag}>{block}"
        kept.append(after)
    return "".join(kept).strip()


def read_call(call: dict[str, Any]) -> MessageCall:
    inner = call.get("function") or call.get("custom")
    if type(inner) is not dict:
        inner = call
    name, kind = string_of(inner, NAME_KEYS), type_of(call)
    arguments = first_of(inner, _ARGUMENTS)
    if name is None and kind and kind not in _CALLS and kind != "function":
        # A built-in tool is named by its item's type, and its arguments are the item's own fields.
        name = kind.removesuffix("_call")
        if arguments is None:
            arguments = first_of(call, ("action", "operation")) or {
                key: value for key, value in call.items() if key not in _NOT_ARGUMENTS and value is not None
            }
    if arguments is None or arguments == "":
        arguments = {}
    return MessageCall(string_of(call, ID_KEYS), name or "unknown", parse_embedded_json(arguments))
