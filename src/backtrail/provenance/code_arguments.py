"""Finds the sources of the arguments of calls that the run's code made without a model."""

from collections import deque
from itertools import islice
from typing import Any

from backtrail.provenance.arguments import LONGEST_VALUE
from backtrail.trace.paths import leaves
from backtrail.trace.records import Origin, Source
from backtrail.trace.values import encode

_MOST_SEEN = 32
_MOST_BYTES = 100_000  # of each
_MOST_ARGUMENTS = 16
_MOST_MISSES = 20


class SeenValues:
    """Holds a run's input and its latest replies."""

    def __init__(self) -> None:
        self._input: list[tuple[Origin, bytes, str | None, str | None]] = []
        self._seen: deque[tuple[Origin, bytes, str | None, str | None]] = deque(maxlen=_MOST_SEEN)

    @property
    def size(self) -> int:
        return sum(len(snapshot) for _, snapshot, _, _ in (*self._input, *self._seen))

    def add(self, origin: Origin, snapshot: bytes, tool: str | None = None, call: str | None = None) -> None:
        entry = origin, snapshot[:_MOST_BYTES], tool, call
        if origin == "user":
            self._input = [entry]
        else:
            self._seen.append(entry)

    def trace_call(self, arguments: Any) -> list[Source]:
        given = islice(leaves(arguments), _MOST_ARGUMENTS) if type(arguments) is dict else ()
        texts = ((path, str(value)) for path, value in given if type(value) in (str, int, float))
        return [self._trace(path, text) for path, text in texts if 0 < len(text) <= LONGEST_VALUE]

    def _trace(self, path: str, text: str) -> Source:
        needle = encode(text)[1:-1]
        # A value of a character or two is in any long reply by chance.
        for origin, snapshot, tool, call in (*self._input, *(self._seen if len(text) > 2 else ())):
            if _holds(snapshot, needle):
                return Source(
                    path, text, origin, tool, call, "in a model's reply" if origin == "code" else None
                )
        return Source(path, text, "code")


def _holds(snapshot: bytes, needle: bytes) -> bool:
    at = -1
    for _ in range(_MOST_MISSES):
        if (at := snapshot.find(needle, at + 1)) < 0:
            break
        edges = snapshot[at - 1 : at] + snapshot[at + len(needle) : at + len(needle) + 1]
        if not (edges[:1].isalnum() or edges[1:].isalnum() or b"-" in edges):
            return True
    return False
