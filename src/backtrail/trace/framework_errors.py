"""Recognises frameworks' limits, refusals and pauses, which they report as exceptions or plain text."""

import re

from backtrail.trace.records import Brake, Failure, Rejection, Status

_CONTROL_FLOW: dict[str, Status] = {
    # LangGraph and Pydantic AI wait for a person's approval, and then make the call again.
    **dict.fromkeys(("GraphInterrupt", "NodeInterrupt", "ApprovalRequired", "CallDeferred"), "paused"),
    "ParentCommand": "ok",  # LangGraph hands over to the parent graph
}
_LIMITS: tuple[tuple[Brake, str], ...] = (
    ("turns", r"UsageLimitExceeded\b.{0,80}(?:request|tool_calls)_limit"),
    ("budget", r"(?:UsageLimit|Budget)Exceeded"),
    ("turns", r"Max(?:Turns|Steps|Iterations)|GraphRecursionError|Calls?LimitExceeded"),
    ("turns", r"Max turns (?:\(\d+\) )?exceeded"),  # the OpenAI Agents SDK's spans carry no exception
)
_UNKNOWN_TOOL = (
    r"Unknown tool\b",
    r"\S+ is not a valid tool",
    r"Tool \S+ not found",
    r"Model tried to call unavailable tool",
    r"\w*NoSuchToolError",
)
_INVALID_ARGUMENTS = (
    r"\d+ validation errors?\b",
    r"Error invoking tool '",
    r"Invalid (?:JSON input|input|arguments) for tool",
    r"Validation failed for input parameters",
    r"\w*(?:Validation|ToolInvocation|InvalidToolInput|InvalidToolArguments|AgentToolCall)Error",
)
_REFUSAL = re.compile(
    r"(?:An error occurred while running the tool\. Please try again\. )?(?:Error: )?"
    f"(?:(?P<unknown_tool>{'|'.join(_UNKNOWN_TOOL)})|(?P<invalid_arguments>{'|'.join(_INVALID_ARGUMENTS)}))"
)


def refusal_in(text: str) -> str | None:
    """Return the kind of rejection, if the text starts like a framework's refusal of a tool call."""
    match = _REFUSAL.match(text)
    return match.lastgroup if match else None


def refusal_of(failure: Failure) -> Rejection | None:
    kind = refusal_in(failure.type) or refusal_in(failure.message)
    return Rejection(kind, failure.message) if kind else None


def brake_in(failure: Failure) -> Brake | None:
    headline = f"{failure.type}: {failure.message[:300]}"
    return next((brake for brake, pattern in _LIMITS if re.search(pattern, headline)), None)


def control_flow_status(exception_type: str) -> Status | None:
    """Return a span's status, if a framework raises this exception only to steer a run."""
    return _CONTROL_FLOW.get(exception_type)
