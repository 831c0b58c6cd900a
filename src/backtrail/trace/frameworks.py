"""Frameworks report their limits and refusals as plain exceptions, or only in what they tell the model."""

import re

from backtrail.trace.records import Brake, Failure

_LIMITS: tuple[tuple[Brake, str], ...] = (
    ("turns", r"UsageLimitExceeded\b.{0,80}(?:request|tool_calls)_limit"),
    ("budget", r"(?:UsageLimit|Budget)Exceeded"),
    ("turns", r"Max(?:Turns|Steps|Iterations)|GraphRecursionError|Calls?LimitExceeded"),
    ("turns", r"Max turns (?:\(\d+\) )?exceeded"),  # the OpenAI Agents SDK's spans carry no exception
)
_REFUSAL = re.compile(
    r"(?:An error occurred while running the tool\. Please try again\. )?(?:Error: )?(?:"
    r"(?P<unknown_tool>Unknown tool name: |\S+ is not a valid tool|Tool \S+ not found|\w*NoSuchToolError)"
    r"|(?P<invalid_arguments>\d+ validation errors?\b|Error invoking tool '|Invalid JSON input for tool"
    r"|\w*(?:ValidationError|ToolInvocationError|InvalidTool(?:Input|Arguments)Error)))"
)


def refusal_in(text: str) -> str | None:
    """The kind of rejection, if the text opens as a framework's refusal of a tool call does."""
    match = _REFUSAL.match(text)
    return match.lastgroup if match else None


def brake_in(failure: Failure) -> Brake | None:
    headline = f"{failure.type}: {failure.message[:300]}"
    return next((brake for brake, pattern in _LIMITS if re.search(pattern, headline)), None)
