"""Reads the messages of every provider. All functions take decoded JSON of any shape, and never raise."""

from backtrail.llm.messages.history import is_history, prompt_in, read_message, system_prompt_in
from backtrail.llm.messages.json_text import (
    MAX_JSON_VALUES,
    as_text,
    parse_embedded_json,
    repaired,
)
from backtrail.llm.messages.responses import read_reply
from backtrail.llm.messages.results import is_mcp_result, mcp_content, read_result
from backtrail.llm.messages.shapes import Message, MessageCall, MessageResult, Role

__all__ = [
    "MAX_JSON_VALUES",
    "Message",
    "MessageCall",
    "MessageResult",
    "Role",
    "as_text",
    "is_history",
    "is_mcp_result",
    "mcp_content",
    "parse_embedded_json",
    "prompt_in",
    "read_message",
    "read_reply",
    "read_result",
    "repaired",
    "system_prompt_in",
]
