"""Joins the runs of a chat whose history the model's provider holds, so that they share their masking.

Such a run names only the response that it continues. Each response therefore leaves a record that points to
its chat: the session under which the chat's runs are linked, after the id of a run that may not be yet.
"""

import re
from collections.abc import Iterator

from backtrail.cache import LRUCache
from backtrail.processing.known_records import RecordCipher
from backtrail.processing.state import RunState
from backtrail.store.interface import KnownRecord, MaskingSink
from backtrail.trace.raw import RawSpan

_RECENT_RESPONSES = 2000
_NO_RUN = "0" * 32
_PREVIOUS = re.compile(rb'"previous_response_id":"([\w=-]{1,1000})"').search
_CONVERSATION = re.compile(rb'"conversation":(?:\{"id": ?)?"(conv_[\w-]{1,200})"').search


def pointer_to(run: str, session: str | None, cipher: RecordCipher) -> str:
    """Return what the responses of a chat that this run starts are stored with, in place of a session."""
    return _NO_RUN + cipher.session(session) if session else run + cipher.session(run)


class ResponseChains:
    def __init__(self, cipher: RecordCipher, sink: MaskingSink) -> None:
        self._cipher, self._sink = cipher, sink
        self._pointers: LRUCache[str, str] = LRUCache(_RECENT_RESPONSES)  # by response, as it may be unstored

    def link(self, run: str, spans: list[RawSpan], state: RunState) -> list[KnownRecord]:
        """Link the run to the chats that it continues. Return the records to store with these spans."""
        records = []
        for span, request in _turns(spans):
            if found := _CONVERSATION(request):
                state.chats.setdefault(self._cipher.session(found[1].decode()), run)
                continue
            pointer = None
            if found := _PREVIOUS(request):
                state.continued.add(earlier := found[1].decode())
                if (pointer := self._pointer_of(earlier)) and not pointer.startswith(run):
                    pointer = _NO_RUN + pointer[len(_NO_RUN) :]  # this batch links that run
            if response := _continuable(span, request):
                records += self._point(response, pointer or pointer_to(run, state.session, self._cipher))
        for earlier in list(state.continued):  # asked again with each batch, as it may be stored late
            if pointer := self._pointer_of(earlier):
                records += self._join(run, pointer, state)
                state.continued.discard(earlier)
        return records

    def _point(self, response: str, pointer: str) -> list[KnownRecord]:
        if self._pointers.peek(response) not in (None, pointer):  # a cache or a stand-in model repeats ids
            return []
        self._pointers.put(response, pointer)
        return [self._cipher.seal(self._as_run(response), pointer, None)]

    def _join(self, run: str, pointer: str, state: RunState) -> list[KnownRecord]:
        first, session = pointer[: len(_NO_RUN)], pointer[len(_NO_RUN) :]
        if first == run or session == self._cipher.session(state.session):
            return []
        state.chats.setdefault(session, run if first == _NO_RUN else first)
        return [] if first == _NO_RUN else [self._cipher.seal(first, session, None)]

    def _pointer_of(self, response: str) -> str | None:
        if (pointer := self._pointers.peek(response)) is None:
            run = self._as_run(response)
            stored = (each.session for each in self._sink.known_records([run], (), ()) if each.run == run)
            if pointer := next(stored, None):
                self._pointers.put(response, pointer)
        return pointer

    def _as_run(self, response: str) -> str:
        """Return the id under which a response's record is stored. It has the shape of a run's."""
        return self._cipher.session(response) * 2


def _turns(spans: list[RawSpan]) -> Iterator[tuple[RawSpan, bytes]]:
    for span in spans:
        if span.kind == "model":
            yield span, span.request if isinstance(span.request, bytes) else b""


def _continuable(span: RawSpan, request: bytes) -> str | None:
    """Return the id of the span's response, if a later request may continue it."""
    is_kept = span.response_id and span.response_id.startswith("resp_") and b'"store":false' not in request
    return span.response_id if is_kept else None
