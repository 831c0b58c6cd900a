"""Replays a run without the agent's code, by sending each recorded turn to a model again."""

import time
from collections.abc import Callable

from backtrail.errors import BacktrailError
from backtrail.replay.decisions import other_decision
from backtrail.replay.model_runner import ModelRunner
from backtrail.replay.original import Original
from backtrail.replay.prompts import read_choices
from backtrail.replay.recording import Divergence, Experiment, Outcome
from backtrail.replay.results import ReplayStep
from backtrail.replay.templates import PromptNotSwapped, swap_prompt
from backtrail.replay.turns import RecordedTurn, recorded_turns
from backtrail.sdk.span import new_run_id
from backtrail.settings import Settings
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo, Span
from backtrail.trace.times import now

Progress = Callable[[int, int, float | None], None]
"""Receives the number of turns done, the number of all turns, and the cost so far."""


class TurnReplay:
    def __init__(self, original: Original, experiment: Experiment, settings: Settings) -> None:
        self._original = original
        self._model = experiment.model
        self._project = settings.project
        self._runner = ModelRunner(experiment.base_url, settings, experiment.timeout_s)
        self._choices = read_choices(experiment.prompts, settings.project)
        self._turns, self._left_out = recorded_turns(original)

    def run(self, progress: Progress) -> Outcome:
        outcome, started = Outcome(spans=[self._root()], stop="answered"), time.perf_counter()
        if self._left_out:
            total = self._left_out + len(self._turns)
            outcome.notes.append(
                f"{self._left_out} of {total} turns are left out: their messages were not kept."
            )
        if any(turn.tools_guessed for turn in self._turns):
            outcome.lose(["the tools' definitions, which were not recorded and are guessed from their calls"])
        try:
            for turn in self._with_prompts():
                self._ask(turn, outcome)
                progress(len(outcome.live), len(self._turns), outcome.cost)
        except PromptNotSwapped as lost:
            outcome.lose([str(lost)])
            outcome.divergence = Divergence(why="not_kept", what=f"the new prompt would lack {lost}")
        except BacktrailError as error:
            if not outcome.live:
                raise
            failed = self._turns[len(outcome.live)].span.turn
            outcome.divergence = Divergence(why="crash", what=f"turn {failed} failed: {error}")
        if outcome.divergence:
            outcome.stop = outcome.spans[0].status = "error"
        outcome.spans[0].duration_s = round(time.perf_counter() - started, 6)
        return outcome

    def steps(self, outcome: Outcome, tree: list[Span]) -> list[ReplayStep]:
        masked, spans = {span.id: span for span in tree}, [turn.span for turn in self._turns]
        steps = [
            ReplayStep(number=span.turn, name="turn", turn=span.turn, result="not reached") for span in spans
        ]
        for step, span, raw in zip(steps, spans, outcome.spans[1:], strict=False):
            change = other_decision(self._original, span, masked[raw.id], raw)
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

    def _with_prompts(self) -> list[RecordedTurn]:
        """Swap the prompts of all turns before any is sent, so that a failure costs nothing."""
        turns, used = [], set()
        for turn in self._turns:
            if swapped := swap_prompt(turn.body["messages"], turn.prompt, self._choices, self._project):
                turn = turn._replace(body=turn.body | {"messages": swapped[0]}, prompt=swapped[1])
                used.add((turn.prompt.name, turn.prompt.version))
            turns.append(turn)
        for choice in self._choices:
            if not any(
                version == choice.version and name in (choice.names or [name]) for name, version in used
            ):
                raise BacktrailError(f"--prompt {choice.given} replaced nothing: no turn used that prompt.")
        return turns

    def _ask(self, turn: RecordedTurn, outcome: Outcome) -> None:
        if (model := self._model or turn.span.requested_model or turn.span.model) is None:
            raise BacktrailError("The run does not say which model it used. Name one with --model.")
        span, left_out = self._runner.ask(model, turn.body, outcome.spans[0])
        span.order, span.prompt, span.prompt_version = (
            turn.span.turn or 0,
            turn.prompt.name,
            turn.prompt.version,
        )
        outcome.spans.append(span)
        outcome.live.append(span.id)
        outcome.lose(turn.lost)
        outcome.leave_out(model, left_out)
