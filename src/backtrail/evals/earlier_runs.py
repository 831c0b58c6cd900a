"""Keeps the runs before a case's own in its conversation, so that `eval update` can run them again."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import UNSET, structs

from backtrail.api.runs import runs
from backtrail.errors import BacktrailError
from backtrail.evals.anonymize.anonymizer import Anonymizer
from backtrail.evals.case import Case, CaseReply, EarlierRun
from backtrail.evals.drafting import reply_of, time_text
from backtrail.evals.recordings import recording_of
from backtrail.integrations.framework_run import CONVERSATION_STATES, PYDANTIC_AI_HISTORY
from backtrail.replay.earlier_turns import has_answers
from backtrail.replay.original import Original, load_original
from backtrail.replay.recording import RecordedCall, Recording
from backtrail.trace.values import as_dict, decode, encode
from backtrail.workspace import Workspace

_MOST_RUNS = 20
_MOST_BYTES = 2**20


class StoredEarlierRun(NamedTuple):
    recording: Recording  # without its models' requests, each of which repeats the conversation
    keys: list[str]  # these three say what its author or its session had masked
    sensitive: list[str]
    hidden: list[str]

    def learn(self, anonymizer: Anonymizer) -> None:
        anonymizer.learn(self.recording.input)
        for call in (*self.recording.state, *self.recording.calls):
            anonymizer.learn(call.input)
            anonymizer.learn(call.output)
            if call.failure:
                anonymizer.learn_error(call.failure)

    def anonymized(self, anonymizer: Anonymizer) -> EarlierRun:
        recording = self.recording
        return EarlierRun(
            run=recording.run,
            at=time_text(recording.started_at),
            input=anonymizer.given(recording.input) if recording.input else UNSET,
            state=[reply_of(state, anonymizer) for state in recording.state],
            tools=[reply_of(call, anonymizer) for call in recording.calls if call.kind == "tool"],
            model=[reply_of(call, anonymizer) for call in recording.calls if call.kind == "model"],
        )


def load_earlier_runs(workspace: Workspace, original: Original) -> list[StoredEarlierRun]:
    """Return the agent's latest runs before this one in its session, oldest first, as many as fit."""
    found: list[StoredEarlierRun] = []
    room = _MOST_BYTES
    for each in _originals_before(workspace, original):
        recording = each.recording()
        recording.calls = [_without_request(call) for call in recording.calls if not call.nested]
        room -= len(recording.input or b"") + _size(recording.calls)
        if room < _size(recording.state) or any(call.not_kept for call in recording.state):
            break
        if found:  # only the oldest says how the conversation stood
            found[0].recording.state = _continued(found[0].recording.state)
        private = each.private("keys"), each.private("values"), list(each.masked_values())
        found.insert(0, StoredEarlierRun(recording, *private))
    return found


def _originals_before(workspace: Workspace, original: Original) -> Iterator[Original]:
    run = original.run
    if not (run.session and run.started_at and original.continues_conversation()):
        return
    until = run.started_at.isoformat()
    for stored in runs(workspace, session=run.session, agent=run.agent, until=until, limit=_MOST_RUNS):
        try:
            earlier = load_original(workspace, stored.summary.id, "eval")
        except BacktrailError:  # it has left the vault
            return
        if earlier.uninterceptable() or earlier.why_missing(earlier.tree[0].input):
            return
        yield earlier


def _without_request(call: RecordedCall) -> RecordedCall:
    if call.kind == "tool":
        return call
    return structs.replace(call, input=None, messages=None, envelope=None, request=None)


def _size(calls: list[RecordedCall]) -> int:
    return sum(len(call.input or b"") + len(call.output or b"") for call in calls)


def _is_state(name: str) -> bool:
    return name in CONVERSATION_STATES


def _continued(states: list[RecordedCall]) -> list[RecordedCall]:
    """Return the states of a run that takes its conversation from the run before it.

    Pydantic AI has no storage to read. An empty entry marks the call that is to get the history.
    """
    marks = [
        structs.replace(
            each, output=encode(dict.fromkeys(as_dict(decode(each.output or b"{}")))), request=None
        )
        for each in states
        if each.name == PYDANTIC_AI_HISTORY
    ]
    return [each for each in states if not _is_state(each.name)] + marks


def conversation_in(case: Case) -> list[CaseReply]:
    """Return the entries of a case that hold its earlier turns: a framework's state, or a tool's reply."""
    states = [each for each in case.state if _is_state(each.name)]
    return states + [each for each in case.tools if has_answers(each.reply)]


def as_case(earlier: EarlierRun, case: Case) -> Case:
    return Case(backtrail_case=1, agent=case.agent, instrumented=case.instrumented, **structs.asdict(earlier))


def recording_to_update(case: Case) -> Recording:
    """Return a case's recording, in which the conversation is neither read nor compared as it is saved.

    The application's storage has moved on, so a live read would bring the turns after the case's own.
    """
    recording = recording_of(case)
    loads = {each.name for each in case.tools if has_answers(each.reply)}
    for call, entry in zip(recording.calls, case.tools, strict=False):
        call.never_live = call.name in loads
        call.input = None if has_answers(entry.arguments) else call.input
    return recording


def whole_conversation(case: Case) -> Recording:
    """Return a recording that plays the earlier runs, and then finds the state that the case starts from."""
    recording = recording_to_update(case)
    recording.state = _continued(recording.state)
    recording.earlier = [recording_to_update(as_case(each, case)) for each in case.earlier]
    loads = {call.name for call in recording.calls if call.never_live}
    for call in (call for each in recording.earlier for call in each.calls):
        call.never_live = call.name in loads  # the first run loaded an empty history
    return recording
