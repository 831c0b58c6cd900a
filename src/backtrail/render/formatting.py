"""Formats figures for people. An unknown figure is never shown as 0."""

import re
from collections.abc import Sequence
from typing import Any

from backtrail.trace.shortening import shortened
from backtrail.trace.values import encode

UNKNOWN = "unknown"
# DEL, the C1 controls and the marks that reverse the direction of text, in UTF-8. JSON leaves them raw.
_RAW_CONTROLS = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2(?:\x80[\xaa-\xae]|\x81[\xa6-\xa9])")
_HEIGHTS = "▁▂▃▄▅▆▇█"
_BARE = re.compile(r"\S+")
_JSON_SCALAR = re.compile(r"-?[\d.]+|true|false|null|absent")


def dollars(amount: float | None) -> str:
    if amount is None:
        return UNKNOWN
    if amount >= 1 or amount == 0:
        return f"${amount:,.2f}"
    digits = f"{float(f'{amount:.3g}'):.9f}".rstrip("0")
    return f"${digits.ljust(4, '0')}"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "under 0.1%" if 0 < share < 0.001 else f"{share * 100:.1f}".removesuffix(".0") + "%"


def seconds(time: float | None) -> str:
    if time is None:
        return UNKNOWN
    if time < 0.9995:
        return f"{time * 1000:.3g} ms" if time >= 1e-6 else "0 ms"
    return f"{time:.3g} s" if time < 120 else f"{time / 60:,.1f} min"


def number(amount: float | None) -> str:
    return UNKNOWN if amount is None else f"{amount:,.2f}".rstrip("0").removesuffix(".")


def score_text(mean: float) -> str:
    """Format a score with three significant digits or more."""
    return number(mean) if abs(mean) >= 10 else f"{mean or 0:.3g}"


def sparkline(values: Sequence[float | None]) -> str:
    """Draw values as a row of blocks, with a dot for zero or unknown."""
    top = max(filter(None, values), default=1)
    return "".join(_HEIGHTS[round(value / top * 7)] if value else "·" for value in values)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def clipped(text: str, limit: int = 80) -> str:
    """Return the text on one line, shortened to the limit."""
    return shortened(" ".join(text.split()), limit)


def quoted(value: Any) -> str:
    """Format an argument's value: bare if that is unambiguous, else as JSON, so that 5 and "5" differ."""
    bare = type(value) is str and _BARE.fullmatch(value) and not _JSON_SCALAR.fullmatch(value)
    return value if bare else encode(value).decode()


def days_apart(days: int, day: str) -> str:
    return (
        f"{counted(abs(days), 'day')} {'after' if days > 0 else 'before'} {day}"
        if days
        else f"the day of {day}"
    )


def printable_json(document: Any) -> bytes:
    """Return JSON in which every character that could steer a terminal is escaped."""
    return _RAW_CONTROLS.sub(lambda match: b"\\u%04x" % ord(match[0].decode()), encode(document))
