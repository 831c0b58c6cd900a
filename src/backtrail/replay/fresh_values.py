"""Recognises the times, durations and random ids that the agent's code makes anew in each run.

Frameworks put them in every message, so a tool that saves a conversation never gets the same arguments twice.
"""

import re
import uuid
from contextlib import suppress
from datetime import UTC, datetime
from functools import wraps
from time import time

from backtrail.replay.recording import Recording

_VALUE = re.compile(
    rb"(?<![0-9A-Za-z])(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)?"
    rb"|PT(?:\d+M)?\d+\.\d\d+S"  # a measured duration
    rb"|[0-9a-f]{8}-?[0-9a-f]{4}-?[47][0-9a-f]{3}-?[0-9a-f]{4}-?[0-9a-f]{12})(?![0-9A-Za-z])"
)
_LONGEST_RUN_S = 600  # a recorded time further from the start is taken for a date in the agent's data
_random_ids: set[uuid.UUID] = set()


def watch_random_ids() -> None:
    """Note each id that `uuid4` makes, since a random id looks just like a constant in the code."""
    make = uuid.uuid4

    @wraps(make)
    def uuid4() -> uuid.UUID:
        _random_ids.add(made := make())
        return made

    uuid.uuid4 = uuid4


def as_recorded(new: bytes, recorded: bytes, recording: Recording, place: int) -> bytes:
    """Return a call's input, with the recorded call's value in place of each fresh one.

    `place` is the index of that call. A value that the run had been given by then is data, and must recur.
    """
    new_parts, old_parts = _VALUE.split(new), _VALUE.split(recorded)
    if len(new_parts) != len(old_parts) or not recording.started_at:
        return new
    given = [recording.input, *(call.output for call in (*recording.state, *recording.calls[:place]))]
    for index in range(1, len(new_parts), 2):
        now, was = new_parts[index], old_parts[index]
        if (
            now != was
            and _are_fresh(now.decode(), was.decode(), recording.started_at.timestamp() - 1)
            and not any(each and (was in each or now in each) for each in given)
        ):
            new_parts[index] = was
    return b"".join(new_parts)


def _are_fresh(now: str, was: str, start: float) -> bool:
    if now.startswith("PT"):
        return was.startswith("PT")
    with suppress(ValueError):  # not a real date, or one is a time and the other an id
        if ":" in now:
            return _is_between(now, start, time()) and _is_between(was, start, start + _LONGEST_RUN_S)
        new_id, old_id = uuid.UUID(now), uuid.UUID(was)
        if new_id.version == old_id.version == 7:  # which begins with its time in milliseconds
            return start <= (old_id.int >> 80) / 1000 <= start + _LONGEST_RUN_S
        return new_id in _random_ids and old_id.version == 4
    return False


def _is_between(text: str, start: float, end: float) -> bool:
    """Return whether a time is in the range. One without a zone may be local or UTC."""
    moment = datetime.fromisoformat(text)
    return any(
        start <= each.timestamp() <= end for each in (moment, moment.replace(tzinfo=moment.tzinfo or UTC))
    )
