"""Chooses which rows of a long tree to show. A browser takes seconds to lay out tens of thousands."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

WHOLE = 400  # up to this many rows, all are shown
_BEFORE, _AFTER = 12, 200


class Gap(NamedTuple):
    """Stands for hidden rows, with the row to centre on to see their start, middle or end."""

    rows: int
    start: int
    middle: int
    end: int


def windowed(count: int, centre: int, landmarks: Iterable[int]) -> Iterator[int | Gap]:
    """Return the indexes of the rows around the centre and each landmark, with gaps in between."""
    if count <= WHOLE:
        yield from range(count)
        return
    start = min(centre, count - _AFTER) - _BEFORE
    shown = set(range(start, start + _BEFORE + _AFTER))
    for place in (0, *landmarks, count - 1):
        shown.update(range(place - 2, place + 3))
    following = 0
    for place in sorted(place for place in shown if 0 <= place < count):
        if place > following:
            yield Gap(place - following, following, (following + place) // 2, max(place - _AFTER, following))
        yield place
        following = place + 1
