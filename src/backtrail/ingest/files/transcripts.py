"""Converts a conversation to a run: each reply of the model is a turn, and each call in it a tool span."""

from collections.abc import Generator, Iterator
from datetime import datetime
from itertools import accumulate, count
from typing import Any

from backtrail.ingest.files.conversations import Conversation, model_fields
from backtrail.ingest.payloads import as_arguments, to_json
from backtrail.llm.messages import Message, MessageCall, read_message
from backtrail.llm.pairing import pair_results
from backtrail.llm.tool_results import rejection_in
from backtrail.trace.raw import RawSpan, Snapshot
from backtrail.trace.records import BRAKES, Failure, Kind, RunInfo
from backtrail.trace.repair import derived_id
from backtrail.trace.values import as_dict

WHOLE_HISTORY = 2000  # messages
WHOLE_HISTORY_BYTES = 8 * 2**20
_WINDOW = 128

_OpenCall = tuple[MessageCall, RawSpan]


class Transcript:
    """Makes the spans of one conversation, in which every message is stored.

    A message is part of the next turn's input. One that no turn follows, and that is not the result of a
    call, gets a span of kind `other` that is named after its role and has its text as the input.
    """

    def __init__(self, run: str, agent: str, conversation: Conversation) -> None:
        self._conversation = conversation
        self._entries = conversation.entries
        self._run = run
        self._agent = agent
        self._root_id = derived_id(run, 0)
        self._order = count(1)
        self._times = _times_of(conversation)
        self._request = to_json(conversation.request) if conversation.request else None
        self._history = _History()
        self._question = conversation.question
        self._answer: str | None = None
        self._open_calls: dict[str | None, _OpenCall] = {}  # of earlier turns, by id

    def spans(self) -> Iterator[RawSpan]:
        """Yield the spans as they are made, which bounds memory. The root comes last, as in a live run."""
        for start, turn, following in self._exchanges():
            end = start + len(turn)
            snapshots = [to_json(entry.message) for entry in self._entries[start : end + len(following)]]
            if turn:
                yield self._turn(start, snapshots[: len(turn)])
            unpaired = yield from self._calls(start, turn, following)
            self._history.extend(snapshots, [message.role for message in (*turn, *following)])
            self._note_question_and_answer(turn, following)
            if end + len(following) == len(self._entries):
                yield from (
                    self._unanswered(end + i, following[i], snapshots[len(turn) + i]) for i in unpaired
                )
        del self._history  # the root repeats the question and the answer, which may be large
        yield from (span for _, span in self._open_calls.values())
        yield self._root()

    def _exchanges(self) -> Iterator[tuple[int, list[Message], list[Message]]]:
        """Yield each turn's position and messages, with the messages between it and the next turn."""
        start = 0
        turn: list[Message] = []
        following: list[Message] = []
        for position, entry in enumerate(self._entries):
            message = read_message(entry.message)
            if message.role != "assistant":
                following.append(message)
            elif turn and not following and self._continues_turn(position):
                turn.append(message)
            else:
                if position:
                    yield start, turn, following
                start, turn, following = position, [message], []
        yield start, turn, following

    def _continues_turn(self, position: int) -> bool:
        """Return whether a message is a further item of one turn, as in OpenAI's Responses format."""
        before, entry = self._entries[position - 1 : position + 1]
        if entry.continues_turn is not None:
            return entry.continues_turn
        return _is_item(before.message) or _is_item(entry.message)

    def _span(self, kind: Kind, name: str, position: int, **fields: Any) -> RawSpan:
        order = next(self._order)
        return RawSpan(
            run=self._run,
            id=derived_id(self._run, order),
            parent=self._root_id,
            kind=kind,
            name=name,
            order=order,
            started_at=self._times[position] if self._times else None,
            instrumentation="transcript",
            **fields,
        )

    def _turn(self, start: int, snapshots: list[Snapshot]) -> RawSpan:
        fields: dict[str, Any] = {"model": self._conversation.model}
        for entry in self._entries[start : start + len(snapshots)]:
            fields |= model_fields(entry.message) | entry.fields
        turn = self._span("model", fields["model"] or "model", start, request=self._request, **fields)
        turn.output = snapshots[0] if len(snapshots) == 1 else b"[%b]" % b",".join(snapshots)
        turn.input, left_out = self._history.window()
        if left_out:
            turn.notes = to_json({"messages_left_out": left_out})
        return turn

    def _calls(
        self, start: int, turn: list[Message], following: list[Message]
    ) -> Generator[RawSpan, None, list[int]]:
        """Yield the calls that these messages complete. Return which of `following` hold anything else."""
        calls = [
            (
                call,
                self._span(
                    "tool",
                    call.name,
                    start,
                    call_id=call.id,
                    input=as_arguments(call.arguments),
                    status="open",
                ),
            )
            for message in turn
            for call in message.calls
        ]
        # A result may come turns later. Ids get reused, and then the latest call with the id takes it.
        named = {result.id for message in following for result in message.results} - {
            call.id for call, _ in calls
        }
        late = [self._open_calls.pop(call_id) for call_id in named if call_id and call_id in self._open_calls]
        spans = {id(call): span for call, span in (*late, *calls)}
        paired = set()
        for call, result in pair_results(
            [Message("assistant", calls=[call for call, _ in late]), *turn, *following]
        ):
            if (span := spans.pop(id(call), None)) is None:
                continue  # the user made that call, as tau2-bench's simulated users do
            span.output, span.rejection = to_json(result.content), rejection_in(result)
            span.status = "rejected" if span.rejection else "ok"
            paired.add(id(result))
            yield span
        for call, span in (*late, *calls):
            if id(call) in spans:
                if earlier := self._open_calls.get(call.id):
                    yield earlier[1]
                self._open_calls[call.id] = call, span
        return [
            index
            for index, message in enumerate(following)
            if message.text or not message.results or not paired.issuperset(map(id, message.results))
        ]

    def _note_question_and_answer(self, turn: list[Message], following: list[Message]) -> None:
        """Note the question, and the answer: a turn that asks for no call and that nothing follows."""
        self._question = self._question or next(
            (m.text for m in following if m.role == "user" and m.text), None
        )
        is_final = not any(message.calls for message in turn) and all(m.role == "system" for m in following)
        self._answer = next((m.text for m in reversed(turn) if m.text), None) if is_final else None

    def _unanswered(self, position: int, message: Message, snapshot: Snapshot) -> RawSpan:
        role = "user" if message.role == "tool" and message.text else message.role
        span = self._span("other", role, position, input=to_json(message.text) if message.text else snapshot)
        if message.text and self._entries[position].message != {"role": role, "content": message.text}:
            span.request = snapshot  # with its images and other fields
        return span

    def _root(self) -> RawSpan:
        chat = self._conversation
        root = self._span("run", self._agent, 0, **chat.usage)
        root.id, root.parent, root.order = self._root_id, None, 0
        root.started_at = min(filter(None, (chat.started_at, *self._times[:1])), default=None)
        if self._times and root.started_at:
            root.duration_s = (self._times[-1] - root.started_at).total_seconds()
        if chat.usage:
            root.model = chat.model  # so that totals can be priced
        root.info = RunInfo(agent=self._agent, user=chat.user, session=chat.session, tags=chat.tags)
        root.unstored = (to_json(chat.other_fields),) if chat.other_fields else ()
        root.input = to_json(self._question) if self._question else None
        root.output = to_json(self._answer) if self._answer else None
        if chat.stop in BRAKES:
            root.brake = chat.stop
        elif chat.stop == "cancelled":
            root.status = "cancelled"
        elif chat.stop == "error":
            root.status, root.error = (
                "error",
                Failure("Error", chat.error or "the file marks the run as failed"),
            )
        return root


class _History:
    """The messages before a turn.

    Whole histories add up to the square of a conversation's length, so late turns get a window. It moves in
    jumps, between which the vault stores each history as an addition to the last.
    """

    def __init__(self) -> None:
        self._snapshots: list[Snapshot] = []
        self._roles: list[str] = []
        self._start = 1  # of the window, which always has the first message too
        self._size = 0  # of the window
        self._unseen = 0  # where the messages start that no turn has had as input

    def extend(self, snapshots: list[Snapshot], roles: list[str]) -> None:
        self._size += sum(map(len, snapshots if self._snapshots else snapshots[1:]))
        self._unseen = len(self._snapshots)
        self._snapshots += snapshots
        self._roles += roles

    def window(self) -> tuple[list[Snapshot], int]:
        """Return the next turn's input, and the number of messages left out of it."""
        length = len(self._snapshots)
        if length > WHOLE_HISTORY:
            start = (length // _WINDOW - 1) * _WINDOW
            while start > 1 and self._roles[start] == "tool":
                start -= 1
            while self._start < min(start, self._unseen):
                self._drop_oldest()
        if self._size > WHOLE_HISTORY_BYTES:
            while self._start < self._unseen and (
                self._size > WHOLE_HISTORY_BYTES // 2 or self._roles[self._start] == "tool"
            ):
                self._drop_oldest()
        return self._snapshots[:1] + self._snapshots[self._start :], self._start - 1

    def _drop_oldest(self) -> None:
        self._size -= len(self._snapshots[self._start])
        self._snapshots[self._start] = b""
        self._start += 1


def _is_item(message: Any) -> bool:
    """Return whether this is an item of the Responses API that is only a part of a turn."""
    kind = str(as_dict(message).get("type"))
    return "role" not in as_dict(message) and (
        kind == "reasoning" or kind.endswith(("_call", "_output")) or kind.startswith("mcp_")
    )


def _times_of(conversation: Conversation) -> list[datetime]:
    """Return each message's time, or none unless most have one. Spans sort by time, so none may go back."""
    known = [entry.time for entry in conversation.entries if entry.time]
    if 2 * len(known) <= len(conversation.entries):
        return []
    return list(accumulate((entry.time or known[0] for entry in conversation.entries), max))
