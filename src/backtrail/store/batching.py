"""Limits on how much of a run, or of a list, both stores handle at a time."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

from backtrail.store.interface import RunPart

T = TypeVar("T")

SLICE = 1500  # ids or hashes that fit a parameter: ClickHouse takes 128 KiB
MAX_SPANS = 100_000  # that one run may be sent, repeats included
_SMALL_RUN = 100  # spans
_GROWTH = 1.25


def slices(items: Iterable[T], size: int = SLICE) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def within_limit(part: RunPart, received: int) -> RunPart:
    """Drop the spans that would take a run past `MAX_SPANS`. A root is always kept, so the run can end."""
    room = max(MAX_SPANS - received, 0)
    if len(part.spans) <= room:
        return part
    roots = [span for span in part.spans[room:] if span.parent is None][-1:]
    return RunPart(
        part.id, part.spans[:room] + roots, part.sealed if room else [], part.mentions if room else []
    )


def summary_may_lag(held: int, added: int) -> bool:
    """Return whether a run's summary can wait until the run is read.

    A large run is summarised only each time it has grown by a quarter, which keeps the total time linear.
    """
    return held > _SMALL_RUN and int(math.log(held, _GROWTH)) == int(math.log(held + added, _GROWTH))
