"""Finds a run's answer in what its entry function returns.

A framework's results also hold its clients, its whole history and random ids. Those are not the
answer, and no replay would repeat them. Classes are recognised by name, so that nothing is imported.
"""

from typing import Any

from backtrail.trace.values import decode

_MAX_DEPTH = 4
_MAX_ITEMS = 20


def package_of(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _is_message(value: Any) -> bool:
    """Other classes of those modules are not messages, such as the text of one or a generated picture."""
    return package_of(value) in ("langchain_core", "pydantic_ai") and any(
        cls.__name__ in ("BaseMessage", "ModelRequest", "ModelResponse") for cls in type(value).__mro__
    )


def _is_history(value: Any) -> bool:
    return type(value) is list and bool(value) and _is_message(value[-1])


def returned_answer(value: Any, depth: int = 0) -> Any:
    """Return the value with each framework result, message or history in it reduced to its answer."""
    if type(value) is str or depth > _MAX_DEPTH:
        return value
    if _is_history(value):
        return returned_answer(value[-1])
    if isinstance(value, dict) and len(value) <= _MAX_ITEMS:
        answer = {key: returned_answer(part, depth + 1) for key, part in value.items()}
        only_messages = answer.keys() == {"messages"} and _is_history(value["messages"])
        return answer["messages"] if only_messages else answer
    if type(value) in (list, tuple) and len(value) <= _MAX_ITEMS:
        return [returned_answer(part, depth + 1) for part in value]
    if _is_message(value):
        return str(getattr(value, "text", None) or "")
    match package_of(value), type(value).__name__:
        case "agents", "RunResult" | "RunResultStreaming":
            return value.final_output
        case "pydantic_ai", "AgentRunResult":
            return value.output
        case "langgraph", "Interrupt" | "GraphOutput":
            return returned_answer(value.value, depth + 1)
        case "starlette", "JSONResponse":
            return decode(value.body)
        case "starlette", "PlainTextResponse" | "HTMLResponse":
            return value.body.decode(errors="replace")
    return value
