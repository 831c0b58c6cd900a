"""Playing a case that has no code: a plain tool loop stands for the agent."""

import time
from collections.abc import Iterator
from typing import Any

from msgspec import UNSET

from backtrail.errors import BacktrailError
from backtrail.evals.case import Case, CaseReply, Round
from backtrail.evals.recordings import nearest_of, recording_of
from backtrail.evals.trajectory import Trajectory, TrajectoryCall
from backtrail.llm.messages import Message, as_text, read_reply
from backtrail.llm.messages import MessageCall as Asked
from backtrail.llm.requests import Object
from backtrail.llm.usage import read_usage
from backtrail.processing.pricing import Pricing
from backtrail.replay.endpoint import Endpoint
from backtrail.replay.prompts import read_choices
from backtrail.replay.recorded_replies import RecordedReplies
from backtrail.replay.recording import Experiment, RecordedCall
from backtrail.settings import Settings
from backtrail.trace.raw import RawSpan
from backtrail.trace.values import encode

_MOST_TURNS = 50  # of one round, for a model that never answers
_OFFLINE = "It has no code, so only its own recorded replies were checked. --model tests a model on it."


class LiveModel:
    """The live model of all such cases."""

    def __init__(self, experiment: Experiment, settings: Settings) -> None:
        self._experiment = experiment
        self._endpoint = Endpoint(experiment.base_url, experiment.timeout_s)
        self._pricing = Pricing(settings)
        choices = read_choices(experiment.prompts, settings.project)
        names = [name for choice in choices for name in choice.names or ("",)]
        if len(names) > 1:
            raise BacktrailError("A case without code has one prompt, its system message. Give one --prompt.")
        self._prompt = choices[0].text(settings.project, names[0]) if choices else None

    def ask(self, body: Object, recorded_model: str) -> tuple[Message, float | None]:
        model, messages = self._experiment.model or recorded_model, body["messages"]
        if self._prompt is not None:
            has_one = messages and messages[0].get("role") in ("system", "developer")
            messages = [{"role": "system", "content": self._prompt}, *(messages[1:] if has_one else messages)]
        completion = self._endpoint.complete(body | {"model": model, "messages": messages})
        span = RawSpan(run="", id="", kind="model", name=model, model=model, **read_usage(completion))
        self._pricing.price(span)
        return read_reply(completion), span.cost


class ToolLoop:
    def __init__(self, case: Case, partner: LiveModel | None) -> None:
        self._case = case
        self._partner = partner
        self._answers = RecordedReplies(recording_of(case))
        self._recorded = iter(case.model)
        self._messages: list[Object] = []
        self._parameters: Object = {}
        self._conduct = Trajectory(notes=[] if partner else [_OFFLINE])

    def play(self) -> Trajectory:
        conduct, started = self._conduct, time.perf_counter()
        for each in self._case.conversation:
            if not conduct.broke_off:
                self._round(each)
        conduct.seconds = time.perf_counter() - started
        return conduct

    def _round(self, given: Round) -> None:
        conduct = self._conduct
        self._messages = [*(() if given.fresh else self._messages), *given.messages]
        self._parameters = self._parameters if given.parameters is None else given.parameters
        for _ in range(given.turns or _MOST_TURNS):
            if (reply := self._turn()) is None:
                return
            conduct.turns += 1
            conduct.result = reply.text or conduct.result
            self._messages += self._answered(reply)
            if conduct.broke_off or not reply.calls:
                return
        if not given.turns:
            conduct.stop, conduct.broke_off = "turns", f"the model gave no answer in {_MOST_TURNS} turns"

    def _turn(self) -> Message | None:
        conduct, recorded = self._conduct, next(self._recorded, None)
        if self._partner:
            usual = recorded or next(reversed(self._case.model), CaseReply(name="model"))
            reply, cost = self._partner.ask(self._parameters | {"messages": self._messages}, usual.name)
            conduct.cost = None if cost is None or conduct.cost is None else conduct.cost + cost
            return reply
        if recorded is None or recorded.reply is UNSET:
            conduct.broke_off = "the model has no recorded reply; ask one live with --model"
            return None
        return read_reply(recorded.reply)

    def _answered(self, reply: Message) -> Iterator[Object]:
        for place, call in enumerate(reply.calls):
            call.id = call.id or f"call_{self._conduct.turns}_{place}"
        yield chat_message(reply)
        for call in reply.calls:
            if not self._conduct.broke_off:
                yield {"role": "tool", "tool_call_id": call.id, "content": self._reply_to(call)}

    def _reply_to(self, call: Asked) -> str:
        conduct, made = self._conduct, TrajectoryCall(call.name, arguments_of(call))
        asked = RecordedCall(kind="tool", name=call.name, input=encode(made.arguments))
        conduct.calls.append(made)
        if (match := self._answers.take(asked, {})) is None:
            conduct.broke_off = f"{call.name} has no recorded reply"
            conduct.unanswered, conduct.nearest = made, nearest_of(self._answers.nearest(asked))
            return ""
        recorded = self._case.tools[match.place]
        made.failed = bool(recorded.rejected or recorded.error)
        if recorded.reply is not UNSET:
            return as_text(recorded.reply)
        why = recorded.rejected.reason if recorded.rejected else recorded.error and recorded.error.message
        return f"Error: {why}" if made.failed else ""


def arguments_of(call: Asked) -> dict[str, Any]:
    return call.arguments if type(call.arguments) is dict else {"input": call.arguments}


def chat_message(reply: Message) -> Object:
    message: Object = {"role": "assistant", "content": reply.text or None}
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": as_text(call.arguments)},
        }
        for call in reply.calls
    ]
    return message | {"tool_calls": calls} if calls else message
