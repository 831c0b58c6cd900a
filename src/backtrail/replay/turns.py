"""A replay without the agent's code: each recorded turn's context is given to a model again."""

import time
from collections.abc import Callable
from typing import Any

from backtrail.errors import BacktrailError
from backtrail.ingest.conventions.attributes import text
from backtrail.llm.messages import read_reply
from backtrail.llm.requests import Object, chat_body, recorded_tools
from backtrail.llm.usage import set_usage
from backtrail.processing.pricing import Pricing
from backtrail.replay.decisions import other_decision
from backtrail.replay.endpoint import Endpoint
from backtrail.replay.original import Original
from backtrail.replay.prompts import read_choices
from backtrail.replay.recording import Divergence, Experiment, Outcome
from backtrail.replay.results import ReplayStep
from backtrail.sdk.span import new_run_id
from backtrail.settings import Settings
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo, Span, Value
from backtrail.trace.times import now
from backtrail.trace.values import decode, encode

Progress = Callable[[int, int, float | None], None]
"""Told the turns done, their number in all, and the cost so far."""


class Turns:
    def __init__(self, original: Original, experiment: Experiment, settings: Settings) -> None:
        self._original = original
        self._experiment = experiment
        self._project = settings.project
        self._pricing = Pricing(settings)
        self._endpoint = Endpoint(experiment.base_url, experiment.timeout_s)
        self._prompts = read_choices(experiment.prompts, settings.project)
        self._all = [span for span in original.tree if span.kind == "model" and span.status == "ok"]
        self._all.sort(key=lambda span: span.turn or 0)
        self.turns = [span for span in self._all if self._held(span.input) and self._held(span.output)]
        if not self.turns:
            raise BacktrailError(
                f"{original.run.name} has no turn whose messages and reply were recorded. "
                "Turn on the capture of content in its instrumentation."
            )
        self._calls = [call for turn in self.turns for call in read_reply(self._value(turn.output)).calls]

    def ask_all(self, progress: Progress) -> Outcome:
        outcome = Outcome(spans=[self._root()], stop="answered", notes=self._notes())
        root, started = outcome.spans[0], time.perf_counter()
        for turn in self.turns:
            try:
                span = self._ask(turn, root)
            except BacktrailError as error:
                if len(outcome.spans) == 1:
                    raise
                outcome.divergence = Divergence(why="crash", what=f"turn {turn.turn} failed: {error}")
                outcome.stop = root.status = "error"
                break
            outcome.spans.append(span)
            outcome.live.append(span.id)
            progress(len(outcome.live), len(self.turns), outcome.cost)
        root.duration_s = round(time.perf_counter() - started, 6)
        return outcome

    def steps(self, outcome: Outcome, tree: list[Span]) -> list[ReplayStep]:
        masked = {span.id: span for span in tree}
        steps = [
            ReplayStep(number=turn.turn, name="turn", turn=turn.turn, result="not reached")
            for turn in self.turns
        ]
        for step, turn, raw in zip(steps, self.turns, outcome.spans[1:], strict=False):
            change = other_decision(self._original, turn, masked[raw.id], raw)
            step.result, step.differences = ("different", [change]) if change else ("same", [])
        return steps

    def _root(self) -> RawSpan:
        run, run_id = self._original.run, new_run_id()
        return RawSpan(
            run=run_id,
            id=run_id[:16],
            kind="run",
            name=run.agent,
            started_at=now(),
            instrumentation="transcript",
            input=self._original.whole(self._original.tree[0].input),
            info=RunInfo(agent=run.agent, env=run.env, replay_of=run.id),
        )

    def _ask(self, turn: Span, root: RawSpan) -> RawSpan:
        model = self._experiment.model or turn.requested_model or turn.model
        if model is None:
            raise BacktrailError("The run does not say which model it used. Name one with --model.")
        span = RawSpan(
            run=root.run,
            id=new_run_id()[:16],
            parent=root.id,
            kind="model",
            name=model,
            order=turn.turn or 0,
            instrumentation="transcript",
            requested_model=model,
            prompt=turn.prompt,
            prompt_version=turn.prompt_version,
            started_at=now(),
        )
        body = chat_body(self._value(turn.input), self._value(turn.request), self._calls) | {"model": model}
        self._replace_prompt(body, span)
        started = time.perf_counter()
        completion = self._endpoint.complete(body)
        span.duration_s = round(time.perf_counter() - started, 6)
        span.input, span.request, span.output = map(encode, (body.pop("messages"), body, completion))
        span.model = text(completion.get("model")) or model
        set_usage(span, completion)
        self._pricing.price(span)
        return span

    def _replace_prompt(self, body: Object, span: RawSpan) -> None:
        """With no code to say where a prompt goes, it takes the place of the system message."""
        for choice in self._prompts:
            if span.prompt in choice.names or not (span.prompt and choice.names):
                if span.prompt not in choice.names and len(choice.names) > 1:
                    raise BacktrailError(f"Say which prompt is meant: --prompt NAME={choice.given}")
                span.prompt = span.prompt or next(iter(choice.names), "system")
                span.prompt_version = choice.version
                messages = body["messages"]
                has_one = messages and messages[0].get("role") in ("system", "developer")
                system = {"role": "system", "content": choice.text(self._project, span.prompt)}
                body["messages"] = [system, *(messages[1:] if has_one else messages)]
                return

    def _notes(self) -> list[str]:
        notes = []
        if left_out := len(self._all) - len(self.turns):
            notes.append(f"{left_out} of {len(self._all)} turns are left out: their messages were not kept.")
        if self._calls and not any(recorded_tools(self._value(turn.request)) for turn in self.turns):
            notes.append(
                "The tools' definitions were not recorded, so they are guessed from the run's calls."
            )
        return notes

    def _held(self, value: Value | None) -> bool:
        return bool(value and value.items != 0 and not self._original.why_missing(value))

    def _value(self, value: Value | None) -> Any:
        return decode(self._original.whole(value) or b"null")
