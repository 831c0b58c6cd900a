"""Reads the fields that providers name differently."""

from typing import Any

TEXTS = {"text", "input_text", "output_text", "refusal", "incomplete_text", "text-content"}
ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "callId", "id")
NAME_KEYS = ("name", "toolName", "tool_name", "function")


def type_of(part: dict[str, Any]) -> str | None:
    return string_of(part, ("type", "part_kind"))


def text_of(part: Any) -> str | None:
    if type(part) is not dict or part.get("thought"):
        return None
    kind = type_of(part)
    if kind is None:
        return string_of(part, ("text",))
    return string_of(part, ("text", "content", "refusal", "value")) if kind in TEXTS else None


def first_of(holder: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := holder.get(key)) is not None:
            return value
    return None


def string_of(holder: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if type(value := holder.get(key)) is str:
            return value
    return None
