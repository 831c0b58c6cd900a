"""Recognises the times, durations and random ids that the agent's code makes anew in each run.

Frameworks put them in every message and applications in their results, so two runs are never quite equal.
"""

import re
import secrets
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import wraps
from time import time
from typing import Any

from backtrail.privacy.pseudonyms import PSEUDONYM, SHOWN
from backtrail.replay.matching import alike_json, masked_alike
from backtrail.replay.recording import FreshValues, Recording
from backtrail.trace.values import decode, encode

_CLOCK = r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?"
_KINDS = {
    "time": rf"\d{{4}}-\d\d-\d\d[T ]{_CLOCK}(?:Z|[+-]\d\d:\d\d)?|20\d{{6}}[T_-]?\d{{6}}Z?",
    "clock": _CLOCK,
    "epoch": r"1\d{9}(?:\.\d+|(?:\d{3}){1,3})?",
    "duration": r"PT(?:\d+M)?\d+\.\d\d+S",
    "address": r"at 0x[0-9a-f]{9,16}",  # in an object's default repr
    "id": r"(?i:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{6,64})",
}
_IN_A_PSEUDONYM = rf"(?<=:)[0-9a-f]{{{SHOWN}}}>"
_HAS_PSEUDONYM = re.compile(PSEUDONYM.pattern.encode()).search
_VALUE = re.compile(
    rf"(?<![0-9A-Za-z])(?!{_IN_A_PSEUDONYM})({'|'.join(_KINDS.values())})(?![0-9A-Za-z])".encode()
)
_SHARED_BY_CHANCE = re.compile(r"[^.]*:[^.]*|\d{10}")  # a time in whole seconds
_MAY_BE_WRITTEN = re.compile(rb"[^.]*:[^.]*|\w{6,7}|\d{8,12}")
_LONGEST_RUN_S = 600  # a recorded time further from the start is taken for a date in the agent's data

_Pair = tuple[str, str]  # a fresh value, and the recorded one that it stands for

made = FreshValues()
"""What the agent has made in this process."""


def watch_random_ids() -> None:
    """Note each id that is made, since a random id looks just like a constant in the code."""

    def watched(make: Callable[..., Any]) -> Any:
        @wraps(make)
        def call(*args: Any, **kwargs: Any) -> Any:
            value = make(*args, **kwargs)
            made.ids[_digits(str(value))] = isinstance(value, uuid.UUID)
            return value

        return call

    uuid.uuid4, secrets.token_hex = watched(uuid.uuid4), watched(secrets.token_hex)


def as_recorded(
    new: bytes, recorded: bytes, recording: Recording, fresh: FreshValues = made, place: int | None = None
) -> bytes:
    """Return a new value, with the recorded value's times and ids in place of the fresh ones.

    `place` is the index of the call that it belongs to. What the run had been given by then is data, and
    must recur.
    """
    return _fit(new, recorded, recording, fresh, place)[0]


def _fit(
    new: bytes, recorded: bytes, recording: Recording, fresh: FreshValues, place: int | None
) -> tuple[bytes, set[_Pair]]:
    """Return the value as recorded, and the pairs that this took and `fresh` does not have yet."""
    new_parts, old_parts = _VALUE.split(new), _VALUE.split(recorded)
    if len(new_parts) > len(old_parts) and _HAS_PSEUDONYM(recorded):  # a credential may look like an id
        new_parts = _VALUE.split(encode(masked_alike(decode(recorded), decode(new))))
    found: set[_Pair] = set()
    if len(new_parts) != len(old_parts) or not recording.started_at:
        return new, found
    given = [recording.input, *(call.output for call in (*recording.state, *recording.calls[:place]))]
    for index in range(1, len(new_parts), 2):
        pair = now, was = new_parts[index].decode(), old_parts[index].decode()
        if now == was or not (kind := _fresh_kind(now, was, recording.started_at, fresh)):
            continue
        if pair not in fresh.pairs:  # otherwise a tool that was sent the value may have repeated it since
            is_given = (each and (old_parts[index] in each or new_parts[index] in each) for each in given)
            if not _SHARED_BY_CHANCE.fullmatch(was) and any(is_given):
                continue
            if kind == "id" and _has_other_partner(pair, fresh.pairs | found):
                continue
            found.add(pair)
        new_parts[index] = old_parts[index]
    return b"".join(new_parts), found


def _has_other_partner(pair: _Pair, pairs: set[_Pair]) -> bool:
    """Tell whether either id already stands for another. An id that was used twice must be so again."""
    new, old = map(_digits, pair)
    return any((_digits(now) == new) != (_digits(was) == old) for now, was in pairs)


def repeats(
    new: bytes | None,
    recorded: bytes | None,
    recording: Recording,
    fresh: FreshValues = made,
    place: int | None = None,
) -> bool:
    """Tell whether a new value is the recorded one, apart from its fresh times and ids."""
    if alike_json(recorded, new):
        return True
    if not (new and recorded):
        return False
    fitted, pairs = _fit(new, recorded, recording, fresh, place)
    if fits := fitted != new and alike_json(recorded, fitted):
        fresh.pairs |= pairs
    return fits


def without_times_and_ids(value: bytes) -> bytes:
    """Remove the times and ids, except those that a document could hold, such as 09:30 or 250000."""
    return _VALUE.sub(lambda found: found[0] if _MAY_BE_WRITTEN.fullmatch(found[0]) else b"", value)


def _fresh_kind(now: str, was: str, start: datetime, fresh: FreshValues) -> str | None:
    """Return the kind of both values, if each run made its own."""
    first = start.timestamp() - 1
    for kind in (
        kind for kind, form in _KINDS.items() if re.fullmatch(form, now) and re.fullmatch(form, was)
    ):
        if kind in ("duration", "address") or (kind == "id" and _are_fresh_ids(now, was, first, fresh)):
            return kind
        earliest = first - 60 * (now.count(":") == 1)  # the seconds were cut off
        if any(earliest <= each <= (fresh.ended_at or time()) for each in _moments(kind, now, start)) and any(
            earliest <= each <= first + _LONGEST_RUN_S for each in _moments(kind, was, start)
        ):
            return kind
    return None


def _are_fresh_ids(now: str, was: str, start: float, fresh: FreshValues) -> bool:
    new, old = _digits(now), _digits(was)
    if len(now) != len(was):
        return False
    if new in fresh.ids:  # a UUID of another version was derived from something, and would be the same again
        return not fresh.ids[new] or old[12] == "4"
    if len(new) == 32 and new[12] == old[12] == "7":  # a version 7 UUID begins with its time in milliseconds
        return start <= int(old[:12], 16) / 1000 <= start + _LONGEST_RUN_S
    return len(new) < 32 and any(each.startswith(new) or each.endswith(new) for each in fresh.ids.copy())


def _digits(text: str) -> str:
    return text.replace("-", "").lower()


def _moments(kind: str, text: str, start: datetime) -> Iterator[float]:
    """Yield the times that a text may mean. One without a zone may be local or UTC."""
    if kind == "epoch":
        yield int(text[:10])
    elif kind == "clock":
        for days in (-1, 0, 1):
            yield from _moments("time", f"{start.date() + timedelta(days)}T{text}", start)
    elif kind == "time":
        with suppress(ValueError):  # not a real date
            moment = datetime.fromisoformat(re.sub(r"^(\d{8})\D?", r"\1T", text))
            yield from (moment.timestamp(), moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
