"""Recognises and reads the items of a conversation's history."""

from collections.abc import Iterable
from typing import Any

from backtrail.llm.messages.fields import first_of, type_of
from backtrail.llm.messages.json_text import parse_embedded_json
from backtrail.llm.messages.parts import add_part, is_call, is_result, read_call
from backtrail.llm.messages.results import read_result
from backtrail.llm.messages.shapes import Message, Role
from backtrail.trace.values import as_dict, objects

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "bot", "chatbot", "tool-call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "tool-response", "observation"), "tool"),
}
# Items of the Responses API that are neither text nor calls: those that the model makes, and the rest.
_MODEL_ITEMS = {"reasoning", "mcp_list_tools"}
_OTHER_ITEMS = {
    *("reasoning_deadline", "current_time_reminder", "additional_tools", "configuration_update"),
    *("compaction", "compaction_trigger", "item_reference"),
}
_BODIES = {"content", "parts", "tool_calls", "function_call", "value", "text"}
_PROMPT_KEYS = ("question", "message", "prompt", "query", "input", "contents", "text")
_SYSTEM_KEYS = ("system", "instructions", "system_instruction", "systemInstruction", "system_prompt")


def read_message(item: Any) -> Message:
    """Read one item of a conversation history."""
    message = Message("user")
    add_item(message, item)
    return message


def system_prompt_in(messages: Iterable[Message], requests: Iterable[Any]) -> str:
    """Return the system prompt: from the start of a history, and from the parameters beside it."""
    stated = (first_of(as_dict(request), _SYSTEM_KEYS) for request in requests)
    texts = [read_message({"role": "system", "content": each}).text for each in stated if each]
    for message in messages:
        texts.append(message.text if message.role == "system" else message.system)
        if message.role != "system":
            break
    return "\n".join(filter(None, texts))


def prompt_in(value: Any) -> str:
    """Return the user's words in a model's input that is not a history: its prompt, or its longest text."""
    if is_message(value):
        return read_message(value).text
    if type(named := first_of(as_dict(value), _PROMPT_KEYS)) is str:
        return named
    parts = (
        [part for key, part in value.items() if key not in _SYSTEM_KEYS] if type(value) is dict else [value]
    )
    return max((part for part in parts if type(part) is str), key=len, default="")


def is_history(value: Any) -> bool:
    """Return whether this is a list of messages. It may hold a few other items."""
    return type(value) is list and 2 * sum(map(is_message, value)) > len(value)


def is_pair(item: Any) -> bool:
    """Return whether this is LangChain's short form of a message: `("user", "Hello")`."""
    return type(item) is list and len(item) == 2 and type(item[0]) is str and item[0] in _ROLES


def is_message(item: Any) -> bool:
    if type(item) is not dict:
        return is_pair(item)
    role, body = _unwrapped(item)
    if role:
        return not _BODIES.isdisjoint(body) or len(body) == 1
    kind = type_of(item) or ""
    return kind in _MODEL_ITEMS or kind in _OTHER_ITEMS or is_call(kind, item) or is_result(kind, item)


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


def add_item(message: Message, item: Any) -> None:
    if is_pair(item):
        item = {"role": item[0], "content": item[1]}
    if type(item) is not dict:
        add_part(message, item)
        return
    role, body = _unwrapped(item)
    if role or "parts" in body or "tool_calls" in body or ("content" in body and "type" not in body):
        message.role = role or message.role
        _add_body(message, body)
    else:
        add_part(message, item)
        if message.calls or message.hosted_calls or message.hosted_results or type_of(item) in _MODEL_ITEMS:
            message.role = "assistant"
        elif type_of(item) in _OTHER_ITEMS:
            message.role = "system"
    if message.role == "user" and message.results:
        message.role = "tool"
    elif message.role == "user" and message.system and not message.text:
        message.role, message.text, message.system = "system", message.system, ""


def _add_body(message: Message, body: dict[str, Any]) -> None:
    content = first_of(body, ("content", "parts", "text", "value", "refusal"))
    earlier_calls = len(message.calls)
    for part in content if type(content) is list else (content,):
        add_part(message, part)
    if message.role == "tool" and not message.results:
        message.text = ""
        message.results.append(read_result(body, content))
    elif len(message.calls) == earlier_calls:  # LangChain lists them both among the parts and beside them
        calls = body.get("tool_calls") or body.get("toolCalls") or [body.get("function_call")]
        message.calls += map(read_call, objects(calls))
