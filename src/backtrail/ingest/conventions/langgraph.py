"""Reads LangChain's metadata, which each instrumentation passes on, and makes LangGraph's nodes steps."""

from collections.abc import Mapping
from typing import Any

from backtrail.ingest.conventions.attributes import SpanAttributes, present
from backtrail.ingest.span_data import OtelSpanData


def refine(facts: SpanAttributes, span: OtelSpanData, metadata: Mapping[str, Any]) -> None:
    stated = present(
        conversation=metadata.get("thread_id") or metadata.get("conversation_id"),
        session=metadata.get("session_id") or metadata.get("langfuse_session_id"),
        user=metadata.get("user_id") or metadata.get("userId") or metadata.get("langfuse_user_id"),
        agent=metadata.get("lc_agent_name"),
        api=metadata.get("ls_provider"),
    )
    for fact, value in stated.items():
        facts.setdefault(fact, value)
    if facts.get("kind") in ("model", "tool"):
        return
    node = metadata.get("langgraph_node")
    if type(node) is str:
        facts["kind"] = "step" if span.name in (node, f"{node}.task") and _decides(node) else "other"
    elif span.name == "LangGraph" or metadata.get("ls_integration") in (
        "langgraph",
        "langchain_create_agent",
    ):
        facts["kind"] = "run"


def _decides(node: str) -> bool:
    """Return whether a node makes decisions. The stock `tools` node, middleware and `__start__` do not."""
    return node != "tools" and "." not in node and not node.startswith("__")
