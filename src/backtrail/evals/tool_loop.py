"""Plays a case that has no code against a live model. A plain tool loop takes the place of the agent."""

import time
from typing import Any

from backtrail.errors import BacktrailError
from backtrail.evals.case import Case, Round
from backtrail.evals.recordings import recording_of
from backtrail.llm.messages import Message, MessageCall, as_text, read_reply
from backtrail.llm.requests import Object, chat_message, tool_message
from backtrail.replay.model_runner import ModelRunner
from backtrail.replay.prompts import PromptChoice
from backtrail.replay.recorded_replies import RecordedReplies
from backtrail.replay.recording import Divergence, Outcome, RecordedCall
from backtrail.replay.templates import PromptNotSwapped, PromptUse, swap_prompt
from backtrail.sdk.span import new_run_id
from backtrail.settings import Settings
from backtrail.trace.raw import RawSpan
from backtrail.trace.values import decode, encode

_MOST_TURNS = 50  # of one round, for a model that never answers


class ToolLoop:
    def __init__(
        self,
        case: Case,
        runner: ModelRunner,
        model: str | None,
        prompts: list[PromptChoice],
        settings: Settings,
    ) -> None:
        self._case = case
        self._runner = runner
        self._model = model
        self._prompts = prompts
        self._project = settings.project
        self._recording = recording_of(case)
        self._replies = RecordedReplies(self._recording)
        self._messages: list[Object] = []
        self._parameters: Object = {}
        self._prompt = PromptUse()
        self._swapped = False
        self._root = RawSpan(run=self._recording.run, id="0" * 16, kind="run", name=case.agent)
        self._outcome = Outcome(spans=[self._root], stop="answered")

    def play(self) -> Outcome:
        outcome, started = self._outcome, time.perf_counter()
        outcome.lose([what for each in self._case.conversation for what in each.not_kept])
        try:
            for each in self._case.conversation:
                if not (outcome.divergence or outcome.lost):
                    self._round(each)
        except PromptNotSwapped as lost:
            outcome.lose([str(lost)])
        except BacktrailError as error:
            outcome.divergence = Divergence(why="crash", what=str(error))
        if self._prompts and not self._swapped:
            outcome.unused_prompt = f"--prompt {self._prompts[0].given} replaced nothing"
        self._root.duration_s = time.perf_counter() - started
        return outcome

    def _round(self, given: Round) -> None:
        if given.fresh or not self._messages:
            name, _, version = (given.prompt or "").rpartition("/")
            self._messages, self._prompt = [], PromptUse(name or None, version or None, given.has_data)
        self._messages += given.messages
        self._parameters = self._parameters if given.parameters is None else given.parameters
        for _ in range(given.turns or _MOST_TURNS):
            reply = self._ask()
            self._root.output = encode(reply.text) if reply.text else self._root.output
            self._messages.append(chat_message(reply))
            for call in reply.calls:
                if not self._outcome.divergence:
                    self._messages.append(tool_message(call.id, self._reply_to(call)))
            if self._outcome.divergence or not reply.calls:
                return
        if not given.turns:
            what = f"the model gave no answer in {_MOST_TURNS} turns"
            self._outcome.stop, self._outcome.divergence = "turns", Divergence(why="timeout", what=what)

    def _ask(self) -> Message:
        outcome, recorded, messages = self._outcome, self._case.model, self._messages
        turn = len(outcome.live)
        model = self._model or (recorded[min(turn, len(recorded) - 1)].name if recorded else "model")
        if swapped := swap_prompt(messages, self._prompt, self._prompts, self._project):
            messages, self._swapped = swapped[0], True
        span, left_out = self._runner.ask(model, self._parameters | {"messages": messages}, self._root)
        outcome.spans.append(span)
        outcome.live.append(span.id)
        outcome.leave_out(model, left_out)
        assert isinstance(span.output, bytes)
        reply = read_reply(decode(span.output))
        for index, call in enumerate(reply.calls):
            call.id = call.id or f"call_{turn}_{index}"
        return reply

    def _reply_to(self, call: MessageCall) -> str:
        root, asked = self._root, RecordedCall(kind="tool", name=call.name, input=encode(arguments_of(call)))
        span = RawSpan(
            run=root.run,
            id=new_run_id()[:16],
            parent=root.id,
            kind="tool",
            name=call.name,
            input=asked.input,
            instrumentation="transcript",
        )
        self._outcome.spans.append(span)
        if (match := self._replies.take(asked, {})) is None:
            what, nearest = f"{call.name} has no recorded reply", self._replies.nearest(asked)
            self._outcome.divergence = Divergence(why="unanswered", what=what, span=span.id, nearest=nearest)
            return ""
        recorded = self._recording.calls[match.place]
        span.output, span.error, span.rejection = recorded.output, recorded.error, recorded.rejection
        if recorded.output is not None:
            return as_text(decode(recorded.output))
        return f"Error: {recorded.failure}" if recorded.failure else ""


def arguments_of(call: MessageCall) -> dict[str, Any]:
    return call.arguments if type(call.arguments) is dict else {"input": call.arguments}
