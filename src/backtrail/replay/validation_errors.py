"""Builds an error of pydantic from its message, so that an agent can catch it and read its `errors()`."""

import ast
import re
from contextlib import suppress
from typing import Any

TITLE = re.compile(r"\d+ validation errors? for (.*)").match
_ERRORS = re.compile(
    r"^(?:(?P<path>\S.*+)\n)?  (?P<message>\S(?s:.{0,2000}?)) \[type=(?P<type>\w++)"
    r"(?:, input_value=(?P<input>.*), input_type=\w++)?\]$",
    re.MULTILINE,
).finditer


def is_validation_error(kind: type) -> bool:
    return hasattr(kind, "from_exception_data")


def rebuild_validation_error(kind: Any, message: str) -> Exception:
    """Return an error of this class with each field, message, type and input that the message shows."""
    from pydantic_core import PydanticCustomError

    title = TITLE(message)
    errors = [
        {
            "type": PydanticCustomError(each["type"], each["message"]),
            "loc": tuple(int(step) if step.isdecimal() else step for step in _steps(each["path"])),
            "input": _value(each["input"]),
        }
        for each in _ERRORS(message, title.end() if title else 0)
    ]
    error: Exception = kind.from_exception_data(title[1] if title else "", errors)
    return error


def _steps(path: str | None) -> list[str]:
    return path.split(".") if path else []


def _value(shown: str | None) -> Any:
    with suppress(ValueError, SyntaxError, TypeError):  # a long value is shown shortened
        return ast.literal_eval(shown or "None")
    return shown
