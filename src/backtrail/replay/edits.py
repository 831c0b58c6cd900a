"""Gives one call the arguments of `--set` or the reply of `--reply`, in the agent's process."""

import inspect
from collections.abc import Callable
from typing import Any

from msgspec import structs

from backtrail.errors import BacktrailError
from backtrail.integrations.framework_call import CallSpan
from backtrail.replay.deserialize import annotation, deserialize
from backtrail.replay.recording import RecordedCall
from backtrail.sdk.span import ActiveSpan
from backtrail.trace.values import as_dict, decode, encode


def read_value(text: str, recorded: Any) -> Any:
    """Read typed text as JSON, unless it is not JSON or stands in place of a text."""
    try:
        return text if type(recorded) is str else decode(text)
    except (ValueError, RecursionError):
        return text


def with_reply(active: ActiveSpan, call: RecordedCall, text: str) -> RecordedCall:
    """Return the recorded call as one that succeeded with this reply."""
    recorded = decode(call.output or b"null")
    value = read_value(text, recorded)
    if isinstance(active, CallSpan):
        value = active.call.as_reply(text, value, recorded)
    elif type(recorded) in (dict, list) and type(value) is str:
        raise BacktrailError(
            f"{call.name} returned {'a list' if type(recorded) is list else 'an object'}, so give --reply "
            f"as JSON. `backtrail reveal RUN {call.span}` shows the recorded reply."
        )
    classes = call.request if type(value) is type(recorded) else None
    succeeded = {"status": "ok", "error": None, "rejection": None, "not_kept": None, "stand_in": False}
    return structs.replace(call, output=encode(value), request=classes, **succeeded)


def with_arguments(
    active: ActiveSpan,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    arguments: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return what to call the function with, and record the new arguments on its span."""
    span = active.span
    was = as_dict(decode(span.input)) if isinstance(span.input, bytes) else {}
    changed = {name: value for name, value in arguments.items() if name not in was or was[name] != value}
    if not changed:  # the model's turn has asked for them
        return args, kwargs
    active.set("input", was | changed)
    if isinstance(active, CallSpan):
        call, body = args
        return (call, active.call.with_arguments(body, was, changed)), kwargs
    signature = inspect.signature(function)
    bound = signature.bind(*args, **kwargs)
    for name, value in changed.items():
        if name in signature.parameters:
            bound.arguments[name] = _typed(function, name, value, bound.arguments.get(name))
        elif name not in kwargs:
            known = ", ".join(signature.parameters) or "none"
            raise BacktrailError(f"{span.name} has no argument {name}. Its arguments are: {known}.")
    return bound.args, bound.kwargs | {name: changed[name] for name in changed.keys() - signature.parameters}


def _typed(function: Callable[..., Any], name: str, value: Any, passed: Any) -> Any:
    """Convert to the annotated type, or without one to that of the date or object that the code passed."""
    kind = annotation(function, name)
    if kind is Any and passed is not None and type(passed).__module__ != "builtins":
        kind = type(passed)
    try:
        return deserialize(value, kind)
    except ValueError as wanted:
        raise BacktrailError(f"The value of --set {name} does not convert to {wanted}.") from wanted
