"""A chat transcript as a run: each assistant message is a turn, and each call that it makes a tool call."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from backtrail.ingest.conventions.attributes import text
from backtrail.ingest.files.conversations import FoundConversation
from backtrail.ingest.payloads import as_arguments, to_json
from backtrail.llm.messages import Message, MessageResult, read_message
from backtrail.llm.tool_results import rejection_in
from backtrail.llm.usage import read_usage
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import BRAKES, Failure, Kind, RunInfo
from backtrail.trace.repair import derived_id
from backtrail.trace.values import as_dict

WHOLE_HISTORY = 2000  # messages
_WINDOW = 128


class Transcript:
    def __init__(self, run: str, agent: str, conversation: FoundConversation) -> None:
        self._conversation = conversation
        self._run = run
        self._agent = agent
        self._root_id = derived_id(run, 0)
        self._order = count(1)
        self._messages = [read_message(item) for item in conversation.messages]
        self._snapshots = [to_json(item) for item in conversation.messages]
        self._request = to_json(conversation.request) if conversation.request else None
        self._unanswered: list[RawSpan] = []

    def spans(self) -> Iterator[RawSpan]:
        """Lazily, since every turn lists the whole history. The root comes last, as in a live run."""
        at = 0
        while at < len(self._messages):
            end = at + 1
            if self._messages[at].role == "assistant":
                end = self._end_of_turn(at)
                yield from self._give_up_on_calls()
                yield self._turn(at, end)
            for message in self._messages[at:end]:
                yield from filter(None, map(self._answered, message.results))
            at = end
        yield from self._give_up_on_calls()
        yield self._root()

    def _end_of_turn(self, start: int) -> int:
        """In OpenAI's Responses format one turn is several items: reasoning, a message, each call."""
        items, end = self._conversation.messages, start + 1
        while end < len(items) and self._messages[end].role == "assistant":
            before, item = as_dict(items[end - 1]), as_dict(items[end])
            if before.get("type") != "reasoning" and not str(item.get("type")).endswith("_call"):
                break
            end += 1
        return end

    def _span(self, kind: Kind, name: str, **known: Any) -> RawSpan:
        order = next(self._order)
        return RawSpan(
            run=self._run,
            id=derived_id(self._run, order),
            parent=self._root_id,
            kind=kind,
            name=name,
            order=order,
            instrumentation="transcript",
            **known,
        )

    def _turn(self, start: int, end: int) -> RawSpan:
        item = as_dict(self._conversation.messages[start])
        model = text(item.get("model")) or self._conversation.model
        made = self._snapshots[start:end]
        turn = self._span(
            "model",
            model or "model",
            model=model,
            output=made[0] if len(made) == 1 else b"[%b]" % b",".join(made),
            request=self._request,
            **read_usage(item),
        )
        self._add_history(turn, start)
        self._unanswered = [
            self._span("tool", call.name, call_id=call.id, input=as_arguments(call.arguments), status="open")
            for message in self._messages[start:end]
            for call in message.calls
        ]
        return turn

    def _add_history(self, turn: RawSpan, length: int) -> None:
        """Whole histories add up to the square of a transcript's length, so late turns get a window.

        It moves in jumps, between which the vault can store each history as an addition to the last.
        """
        if length <= WHOLE_HISTORY:
            turn.input = self._snapshots[:length]
            return
        start = (length // _WINDOW - 1) * _WINDOW
        while start > 1 and self._messages[start].role == "tool":
            start -= 1
        turn.input = [self._snapshots[0], *self._snapshots[start:length]]
        turn.notes = to_json({"messages_left_out": start - 1})

    def _answered(self, result: MessageResult) -> RawSpan | None:
        """Call ids get reused, so a reply is looked for only among the last turn's calls."""
        calls = self._unanswered
        call = next((call for call in calls if result.id and call.call_id == result.id), None)
        if call is None:
            unnamed = [call for call in calls if not (call.call_id and result.id)]
            call = next(
                (call for call in unnamed if call.name == result.name), unnamed[0] if unnamed else None
            )
        if call:
            calls.remove(call)
            call.output, call.rejection = to_json(result.content), rejection_in(result)
            call.status = "rejected" if call.rejection else "ok"
        return call

    def _give_up_on_calls(self) -> list[RawSpan]:
        calls, self._unanswered = self._unanswered, []
        return calls

    def _root(self) -> RawSpan:
        said = self._conversation
        root = self._span("run", self._agent, started_at=said.started_at, **said.usage)
        root.id, root.parent, root.order = self._root_id, None, 0
        root.info = RunInfo(agent=self._agent, user=said.user, session=said.session, tags=said.tags)
        root.input = _first_text(self._messages, "user")
        root.output = _first_text(self._messages[::-1], "assistant")
        if said.stop in BRAKES:
            root.brake = said.stop
        elif said.stop == "cancelled":
            root.status = "cancelled"
        elif said.stop == "error":
            root.status, root.error = "error", Failure("Error", said.error or "the transcript says so")
        return root


def _first_text(messages: list[Message], role: str) -> bytes | None:
    return next(
        (to_json(message.text) for message in messages if message.role == role and message.text), None
    )
