"""Pools the private values of the latest runs, for the calls that are made outside any run.

A queue or a callback can bring any run's data to such a call, and nothing tells which run that was.
"""

from collections.abc import Callable
from itertools import islice

from backtrail.native import plain_lock
from backtrail.privacy.known_values import KnownValues

RECENT_RUNS = 1000
_SPARE_BYTES = 8 * 2**20


class RecentValues:
    """Pools the values only when they are needed."""

    def __init__(self, known_of: Callable[[str], KnownValues]) -> None:
        self._known_of = known_of
        self._lock = plain_lock()
        self._runs: dict[str, None] = {}  # the most recently active last
        self._unpooled = 0  # at most this many of the last runs have values that the pool lacks
        self._pool = KnownValues()
        self._most_bytes = _SPARE_BYTES

    def note(self, run: str) -> None:
        """Take note that this run may have found new values."""
        with self._lock:
            self._runs.pop(run, None)
            self._runs[run] = None
            if len(self._runs) > RECENT_RUNS:
                del self._runs[next(iter(self._runs))]
            self._unpooled += 1

    def add(self, known: KnownValues) -> None:
        """Pool values that no run has found, such as a feedback comment's."""
        with self._lock:
            self._pool.absorb(known)

    def pool(self) -> KnownValues:
        with self._lock:
            self._add_latest(self._unpooled)
            self._unpooled = 0
            if self._pool.size > self._most_bytes:  # let go of what only older runs have found
                self._pool = KnownValues()
                self._add_latest(RECENT_RUNS)
                self._most_bytes = 2 * self._pool.size + _SPARE_BYTES
            return self._pool

    def _add_latest(self, count: int) -> None:
        # The runs of a session share their values, so those are added once.
        for known in {self._known_of(run) for run in islice(reversed(self._runs), count)}:
            self._pool.absorb(known, loaded_too=True)
