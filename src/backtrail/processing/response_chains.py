"""Joins the runs of a chat whose history the model's provider holds, so that they share their masking.

Such a run has no session of its own, and names only the response that it continues. Each response therefore
leaves a record that points to the chat's first run.
"""

import re

from backtrail.cache import LRUCache
from backtrail.processing.known_records import RecordCipher
from backtrail.processing.state import RunState
from backtrail.store.interface import KnownRecord, MaskingSink
from backtrail.trace.raw import RawSpan

_RECENT_RESPONSES = 2000
_POINTER = "0"  # follows the first run's id in a record, where the id alone would name a calling run
_PREVIOUS = re.compile(rb'"previous_response_id":"([\w=-]{1,1000})"').search
_CONVERSATION = re.compile(rb'"conversation":(?:\{"id": ?)?"(conv_[\w-]{1,200})"').search


class ResponseChains:
    def __init__(self, cipher: RecordCipher, sink: MaskingSink) -> None:
        self._cipher, self._sink = cipher, sink
        self._first_runs: LRUCache[str, str] = LRUCache(_RECENT_RESPONSES)  # by response, until it is stored

    def session_of(self, run: str, spans: list[RawSpan], state: RunState) -> str | None:
        """Return the session to mask this run in, if it has just turned out to continue a chat."""
        if state.session and not state.first_run:
            return None
        responses = _responses(spans)
        for request in filter(None, map(_request_of, spans)):
            if found := _CONVERSATION(request):
                return found[1].decode()
            if not state.continues and (found := _PREVIOUS(request)):
                earlier = found[1].decode()
                is_its_own = earlier in responses or self._first_runs.peek(earlier) == run
                state.continues = None if is_its_own else earlier
        if state.continues and not state.first_run:  # asked again with each batch, as it may be stored late
            state.first_run = self._first_run_of(state.continues)
        for response in self._unclaimed(responses, run, state):
            self._first_runs.put(response, state.first_run or run)
        return None if state.session else state.first_run

    def records(self, run: str, spans: list[RawSpan], state: RunState) -> list[KnownRecord]:
        """Return the pointers of these spans' responses, and the first run's link to its chat."""
        if state.session != state.first_run:  # it has a real session
            return []
        responses = self._unclaimed(_responses(spans), run, state)
        pointer = (state.first_run or run) + _POINTER
        records = [self._cipher.seal(self._as_run(each), pointer, None) for each in responses]
        if state.first_run and state.recorded_as != (session := self._cipher.session(state.session)):
            records.append(self._cipher.seal(state.first_run, session, None))
        return records

    def _unclaimed(self, responses: list[str], run: str, state: RunState) -> list[str]:
        """Leave out the ids that another chat has had, since a cache or a stand-in model repeats them."""
        return [each for each in responses if self._first_runs.peek(each) in (None, run, state.first_run)]

    def _first_run_of(self, response: str) -> str | None:
        if first := self._first_runs.peek(response):
            return first
        run = self._as_run(response)
        stored = (each for each in self._sink.known_records([run], (), ()) if each.run == run)
        return next((each.session.removesuffix(_POINTER) for each in stored), None)

    def _as_run(self, response: str) -> str:
        """Return the id under which a response's record is stored. It has the shape of a run's."""
        return self._cipher.session(response) * 2


def _request_of(span: RawSpan) -> bytes:
    return span.request if span.kind == "model" and isinstance(span.request, bytes) else b""


def _responses(spans: list[RawSpan]) -> list[str]:
    """Return the ids of the responses that a later request may continue."""
    return [
        span.response_id
        for span in spans
        if span.response_id
        and span.response_id.startswith("resp_")
        and b'"store":false' not in _request_of(span)
    ]
