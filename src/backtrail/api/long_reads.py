"""Makes concurrent readers of long runs take turns, so that together they hold at most one longest run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from backtrail import malloc
from backtrail.errors import Overloaded
from backtrail.store.batching import MAX_SPANS
from backtrail.trace.records import Summary

_LONG_SPANS, _VERY_LONG_SPANS = 2000, 30_000


class ReadBudget:
    """Counts the spans that all readers hold in memory."""

    def __init__(self, wait_seconds: float = 30) -> None:
        self._free, self._wait_seconds, self._changed = MAX_SPANS, wait_seconds, threading.Condition()

    @contextmanager
    def reader(self) -> Iterator[None]:
        """Hold what `make_room_for` reserves in this context until the block ends."""
        token = _reservation.set(own := _Reservation(self))
        try:
            yield
        finally:
            _reservation.reset(token)
            with self._changed:
                self._free += own.spans
                self._changed.notify_all()

    def reserve(self, spans: int) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._free >= spans, self._wait_seconds):
                raise Overloaded("The server is busy showing other long runs. Try again shortly.")
            self._free -= spans


@dataclass
class _Reservation:
    budget: ReadBudget
    spans: int = 0


_reservation: ContextVar[_Reservation | None] = ContextVar("backtrail_reservation", default=None)


def make_room_for(*runs: Summary) -> None:
    """Wait until there is memory for the runs' spans. A reader waits once, so two never block each other."""
    spans = min(sum(run.steps + run.turns + run.tool_calls for run in runs), MAX_SPANS)
    if spans >= _LONG_SPANS and (own := _reservation.get()) and not own.spans:
        own.budget.reserve(spans)
        own.spans = spans
    if spans > _VERY_LONG_SPANS:
        malloc.trim()  # a page that showed it may have left a copy for the garbage collector
