"""Reads a tool's result, without the blocks and envelopes around it."""

from typing import Any

from backtrail.llm.messages.fields import ID_KEYS, NAME_KEYS, first_of, string_of, text_of, type_of
from backtrail.llm.messages.json_text import as_text, parse_embedded_json
from backtrail.llm.messages.shapes import MessageResult
from backtrail.trace.values import as_dict

FAILED_RESULTS = {"tool-error", "retry-prompt"}
_FAILURES = ("error", "failed", "denied", "retried")
_MCP_KEYS = {"content", "structuredContent", "structured_content", "_meta", "meta", "resultType"}


def read_result(holder: dict[str, Any], content: Any) -> MessageResult:
    """Read a tool's result from its content and the message or part that holds it."""
    error = holder.get("error")  # a flag, or the reason
    if not content and type(error) in (str, dict):
        content = error.get("message", error) if type(error) is dict else error
    failed = bool(error) or _is_flagged(holder) or type_of(holder) in FAILED_RESULTS
    if type(content) is dict and content.keys() == {"type", "value"}:  # Vercel's tagged output
        failed = failed or content["type"] in ("error-text", "error-json", "execution-denied")
        content = content["value"]
    content = _without_blocks(content)
    if is_mcp_result(content):
        failed = failed or _is_flagged(content)
        content = mcp_content(content)
    elif type(content) is dict and str(content.get("type")).endswith("_tool_result_error"):
        failed, content = True, content.get("error_code")
    call_id = string_of(holder, ID_KEYS)
    if call_id is None and type(ids := holder.get("tool_call_ids")) is list and ids:
        call_id = as_text(ids[0])
    return MessageResult(call_id, string_of(holder, NAME_KEYS), content, failed)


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
    structured = (
        None if _is_flagged(result) else first_of(result, ("structuredContent", "structured_content"))
    )
    if type(structured) is dict and structured.keys() == {"result"}:  # servers wrap what is not an object
        return parse_embedded_json(structured["result"])
    return structured or _without_blocks(result.get("content", result))


def _is_flagged(result: dict[str, Any]) -> bool:
    flagged = result.get("is_error") or result.get("isError")
    return bool(flagged) or result.get("status") in _FAILURES or result.get("outcome") in _FAILURES


def _without_blocks(content: Any) -> Any:
    """Return a result's text or JSON, without the content blocks around it."""
    if type(content) is dict and content.get("type") == "input_text":
        content = [content]
    if type(content) is list and content:
        if all(map(_is_text_block, content)):
            content = "\n".join(text_of(block) or "" for block in content)
        elif len(content) == 1 and as_dict(content[0]).keys() == {"json"}:  # Bedrock
            content = content[0]["json"]
    return parse_embedded_json(content)


def _is_text_block(block: Any) -> bool:
    return text_of(block) is not None and ("type" in block or len(block) == 1)
