"""Holds another tracer's span, decoded from any encoding, before a convention is applied."""

import base64
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypeVar

from msgspec import Struct

from backtrail.errors import BacktrailError
from backtrail.trace.times import from_ns, parse_time, to_us

MAX_NESTING = 20
MAX_ITEMS = 50_000  # attributes or events of a span, or items of a value
_MAX_TIME_NS = 2**64

T = TypeVar("T")
Attributes = dict[str, Any]
Event = tuple[str, Attributes]


class Unreadable(Exception):
    """Raised for one bad span or record. The rest can be stored. The message never quotes the input."""


class OtelSpanData(Struct, kw_only=True):
    trace: str
    id: str
    parent: str | None = None
    name: str = ""
    start_ns: int = 0  # 0 is unknown
    end_ns: int = 0
    attributes: Attributes = {}
    events: list[Event] = []
    failed: bool = False
    status_message: str = ""
    is_entry: bool = False  # it serves a request or consumes a message
    resource: Attributes = {}

    def __post_init__(self) -> None:
        if len(self.trace) != 32 or not self.trace.strip("0"):
            raise Unreadable("its trace id is not 16 bytes, or is all zeros")
        if len(self.id) != 16 or not self.id.strip("0"):
            raise Unreadable("its span id is not 8 bytes, or is all zeros")
        if not (self.parent and self.parent.strip("0")):
            self.parent = None
        elif len(self.parent) != 16:
            raise Unreadable("its parent's id is not 8 bytes")
        if not (0 <= self.start_ns < _MAX_TIME_NS and 0 <= self.end_ns < _MAX_TIME_NS):
            raise Unreadable("its times are out of range")

    @property
    def started_at(self) -> datetime | None:
        return from_ns(self.start_ns) if self.start_ns else None


_HEX = re.compile("(?:0[xX])?([0-9a-fA-F]*)")


def hex_id(written: object, digits: int) -> str:
    """Convert an id in hex, base64 or an integer to lower-case hex. Its length is checked later."""
    if type(written) is int and written >= 0:
        return f"{written:0{digits}x}"
    if written is None:
        return ""
    if type(written) is str:
        if match := _HEX.fullmatch(written):
            return match[1].lower()
        try:
            return base64.b64decode(written.replace("-", "+").replace("_", "/"), validate=True).hex()
        except ValueError:
            pass
    raise Unreadable("one of its ids is neither hex nor base64")


def nanoseconds(written: Any, unit: int = 1) -> int:
    """Convert a time, written as a number of units or in ISO 8601, to nanoseconds. 0 means unknown."""
    try:
        if type(written) is str and not written.strip().isdecimal():
            return to_us(parse_time(written)) * 1000 if written else 0
        return int(written or 0) * unit
    except (BacktrailError, TypeError, ValueError, OverflowError):
        raise Unreadable("one of its times is neither ISO 8601 nor a number") from None


def bounded(items: Sequence[T]) -> Sequence[T]:
    if len(items) > MAX_ITEMS:
        raise Unreadable(f"it has more than {MAX_ITEMS:,} attributes, events or items in a value")
    return items[:]  # protobuf makes a slice in one call, where iterating asks for each item by its index


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise Unreadable(f"one of its values is nested more than {MAX_NESTING} levels deep")
