"""Converts between values and the JSON that messages carry as text."""

import ast
import json
import sys
from contextlib import suppress
from typing import Any

from backtrail.trace.values import decode, encode, snapshot

_LONGEST_LITERAL = 20_000
MAX_JSON_VALUES = 2_000_000
_LARGEST_DECODED = 64 * 2**20  # bytes of memory, of which one emoji makes each character take four


def as_text(value: Any) -> str:
    if type(value) is str:
        return value
    try:
        return encode(value).decode()
    except (RecursionError, ValueError):
        return ""


def parse_embedded_json(value: Any) -> Any:
    """Return the object or array that a string holds as JSON, and any other value unchanged."""
    if type(value) is str and value.lstrip()[:1] in ("{", "[") and not _is_too_large(value):
        try:
            return decode(value)
        except (RecursionError, ValueError):
            with suppress(RecursionError, ValueError):
                return decode(repaired(value))
    return value


def _is_too_large(text: str) -> bool:
    """Return whether this JSON is too large to decode: values take far more memory than their text."""
    if len(text) <= MAX_JSON_VALUES:
        return False
    values = text.count(",") + text.count("[") + 2 * text.count("{")
    return values > MAX_JSON_VALUES or sys.getsizeof(text) > _LARGEST_DECODED


def repaired(text: str | bytes) -> bytes:
    """Return strict JSON for text with NaN or half of a surrogate pair, as Python and JavaScript write."""
    return snapshot(json.loads(text))[0]


def json_or_literal(text: str) -> Any:
    """Parse JSON, or the Python literal that some data sets have in its place."""
    value = parse_embedded_json(text)
    if value is text and text.startswith("{'") and len(text) < _LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return decode(snapshot(ast.literal_eval(text))[0])
    return value
