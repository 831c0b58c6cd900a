"""Remembers the text of the latest calls outside any run, since a run may find a private value in it later.

A message is often queued as soon as it arrives, a second before a tool's argument shows it to be a password.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from backtrail.native import monotonic
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.normalized_text import NormalizedText
from backtrail.privacy.streams import join_stream, may_be_streamed
from backtrail.processing.state import Scope
from backtrail.trace.raw import RawSpan, Snapshot

KEPT_BYTES = 2 * 2**20
_CALL_BYTES = 1000  # so that small calls, each of which is searched by itself, are bounded in number too


class OutsideCalls:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._calls: deque[tuple[str, str, float]] = deque()  # the run, normalised text and arrival of each
        self._bytes = 0

    def keep(self, raw: RawSpan) -> None:
        plain = "\n".join(NormalizedText(snapshot).plain for snapshot in _snapshots(raw))[: KEPT_BYTES // 2]
        self._calls.append((raw.run, plain, monotonic()))
        self._bytes += len(plain) + _CALL_BYTES
        while self._bytes > KEPT_BYTES:
            self._bytes -= len(self._calls.popleft()[1]) + _CALL_BYTES

    def pass_on(self, finders: Iterable[Scope], known_of: Callable[[str], KnownValues]) -> None:
        """Teach the finders' new values to the run of each call that holds one."""
        new, since = KnownValues(), math.inf
        for scope in finders if self._calls else ():
            if scope.known.has_unsaved:
                new.absorb_unsaved(scope.known)
                since = min(since, scope.since)
        for run, plain, arrival in reversed(self._calls):
            if arrival < since:  # the finders had not begun, so it has nothing of theirs
                break
            if new.find(plain):
                known_of(run).learn_from(new, plain)


def _snapshots(raw: RawSpan) -> Iterator[Snapshot]:
    inputs = raw.input if isinstance(raw.input, list) else [raw.input]
    for value in (*inputs, raw.output, raw.request, raw.notes, *raw.error_messages()):
        if isinstance(value, bytes):
            yield value
            if may_be_streamed(value):
                yield join_stream(value)[0]
