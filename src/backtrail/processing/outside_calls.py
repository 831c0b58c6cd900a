"""Remembers the text of the latest calls outside any run, since a run may find a private value in it later.

A message is often queued as soon as it arrives, a second before a tool's argument shows it to be a password.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property

from backtrail.privacy.confidential import phrases_in
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.privacy.normalized_text import NormalizedText, fold
from backtrail.privacy.streams import join_stream, may_be_streamed
from backtrail.trace.raw import RawSpan, Snapshot

KEPT_BYTES = 2 * 2**20
_CALL_BYTES = 1000  # so that small calls, each of which is searched by itself, are bounded in number too


class _Call:
    def __init__(self, raw: RawSpan) -> None:
        self.run = raw.run
        self._snapshots = list(_snapshots(raw))
        self.size = sum(map(len, self._snapshots)) + _CALL_BYTES
        if self.size > KEPT_BYTES // 2:
            self.size = len(self.text) + _CALL_BYTES

    @cached_property
    def text(self) -> str:
        snapshots, self._snapshots = self._snapshots, []
        snapshots += [join_stream(each)[0] for each in snapshots if may_be_streamed(each)]
        return "\n".join(NormalizedText(each).text for each in dict.fromkeys(snapshots))[: KEPT_BYTES // 2]

    @cached_property
    def plain(self) -> str:
        return fold(self.text)

    @cached_property
    def phrases(self) -> "array[int]":
        return array("q", phrases_in(self.plain))


class OutsideCalls:
    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._calls: deque[_Call] = deque()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._calls)

    def keep(self, raw: RawSpan) -> None:
        self._calls.append(call := _Call(raw))
        self._bytes += call.size
        while self._bytes > KEPT_BYTES:
            self._bytes -= self._calls.popleft().size

    def pass_on(self, new: KnownValues, known_of: Callable[[str], KnownValues]) -> None:
        """Teach new values to the run of each call that holds one."""
        phrases = new.phrases()
        for call in self._calls.copy() if new.state else ():
            if patterns := new.patterns_in(call.plain):
                known = known_of(call.run)
                if any(value.rank > 1 for value in patterns.values()):
                    self._masker.learn_partly_masked(call.text, new.find(call.plain), known)
                known.add(patterns)
            if phrases and not phrases.isdisjoint(call.phrases):
                known_of(call.run).learn_quotations(new, call.plain)


def _snapshots(raw: RawSpan) -> Iterator[Snapshot]:
    inputs = raw.input if isinstance(raw.input, list) else [raw.input]
    values = (*inputs, raw.output, raw.request, raw.notes, *raw.error_messages())
    return (value for value in values if isinstance(value, bytes))
