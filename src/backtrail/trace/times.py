"""Converts and parses times, which are always in UTC."""

import re
from datetime import UTC, datetime, timedelta

from backtrail.errors import BacktrailError

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def now() -> datetime:
    return datetime.now(UTC)


def from_ns(nanoseconds: int) -> datetime:
    return from_us(nanoseconds // 1000)


def from_us(microseconds: int) -> datetime:
    return EPOCH + timedelta(0, 0, microseconds)


def to_us(time: datetime) -> int:
    return (time - EPOCH) // _MICROSECOND


def parse_time(text: str | datetime) -> datetime:
    """Parse an ISO 8601 date or time (in UTC unless it says otherwise), or a time ago such as `48h`."""
    try:
        if isinstance(text, datetime):
            time = text
        elif ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
            time = now() - timedelta(**{_UNITS[ago[2]]: float(ago[1])})
        else:
            time = datetime.fromisoformat(text.strip().upper())
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise BacktrailError(
            f"{text!r} is not a valid time. Use 2026-09-21, 2026-09-21T02:00, or a time ago: 48h, 7d."
        ) from None
