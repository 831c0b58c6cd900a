"""A replay from start to end: run it, store it, compare it, and say what that shows."""

import math
from collections.abc import Callable, Sequence

from msgspec import structs

from backtrail.api.runs import show
from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.replay.decisions import call_text
from backtrail.replay.endpoint import checked_url
from backtrail.replay.original import Original, load_original
from backtrail.replay.recording import Experiment, Outcome, Recording
from backtrail.replay.results import AttemptResult, Cause, Diverging, Replay, ReplayStep, Result
from backtrail.replay.runner import run_agent
from backtrail.replay.steps import ReplayComparison, changed_by_hash
from backtrail.replay.turns import Progress, Turns
from backtrail.replay.verdict import code_differs, judge, what_varied
from backtrail.trace.records import Span
from backtrail.workspace import STALL_SECONDS, Workspace

_FURTHER: tuple[Result, ...] = ("same", "different", "diverged")


def replay(
    workspace: Workspace,
    run: str,
    experiment: Experiment,
    *,
    app: str | None = None,
    no_code: bool = False,
    times: int = 1,
    progress: Progress = lambda *_: None,
) -> Replay:
    if no_code and app:
        raise BacktrailError("--app and --no-code exclude each other. Leave one out.")
    if experiment.base_url:
        checked_url(experiment.base_url)
    original = load_original(workspace, run)
    app = None if no_code else app or _listed_app(workspace, original, experiment)
    replaying = _Replaying(workspace, original, experiment)
    return replaying.with_code(app, times) if app else replaying.without_code(times, progress)


def _listed_app(workspace: Workspace, original: Original, experiment: Experiment) -> str | None:
    agent = original.run.agent
    app = workspace.settings.agents.get(agent)
    if app is None and not experiment.asks_model:
        raise BacktrailError(
            f'Say where the agent\'s code is: --app MODULE:FUNCTION, or `{agent} = "MODULE:FUNCTION"` under '
            "[agents] in backtrail.toml. Or replay without the code: --model NAME --base-url URL."
        )
    return None if experiment.base_url and original.uninterceptable() else app


class _Replaying:
    def __init__(self, workspace: Workspace, original: Original, experiment: Experiment) -> None:
        self._workspace = workspace
        self._original = original
        self._experiment = experiment
        # A replay skips the tools' bodies, and with them their calls of `sensitive()`.
        self._masked_values = original.private("values") + original.masked_values()
        self._masked_keys = tuple(original.private("keys"))

    def with_code(self, app: str, times: int) -> Replay:
        original, experiment, settings = self._original, self._experiment, self._workspace.settings
        if call := original.uninterceptable():
            how = "@backtrail.tool" if call.kind == "tool" else "@backtrail.model or backtrail.wrap"
            raise BacktrailError(
                f"The {call.kind} call {call_text(call)} did not pass through Backtrail, so a replay "
                f"could not keep it from really running. Either decorate it ({how}) and record the run "
                "again, or replay without the code: --no-code --model NAME --base-url URL."
            )
        recording = original.recording()
        outcomes = [outcome for _, outcome in run_agent(app, [recording] * times, experiment, settings)]
        tries = [self._compared(recording, outcome) for outcome in outcomes]
        varied = what_varied(original, experiment, outcomes)
        if any(each.result != "same" for each in tries) and self._code_differs(
            app, recording, outcomes[0], varied
        ):
            varied.append("code")
        return self._judged(outcomes, tries, varied)

    def without_code(self, times: int, progress: Progress) -> Replay:
        if self._experiment.live_reads:
            raise BacktrailError("--live-reads needs the agent's code. Name it with --app MODULE:FUNCTION.")
        turns = Turns(self._original, self._experiment, self._workspace.settings)
        outcomes, tries = [], []
        for _ in range(times):
            outcomes.append(outcome := turns.ask_all(progress))
            name, tree = self._store(outcome)
            tries.append(self._closed(outcome, name, turns.steps(outcome, tree)))
        return self._judged(outcomes, tries, what_varied(self._original, self._experiment, outcomes))

    def _code_differs(self, app: str, recording: Recording, outcome: Outcome, varied: list[Cause]) -> bool:
        """An experiment that changes something else needs a control, which is free and is not stored."""
        experiment = self._experiment
        if not (experiment.asks_model or varied):
            return True
        if experiment.asks_model or experiment.live_reads:
            plain = Experiment(timeout_s=experiment.timeout_s)
            [(_, outcome)] = run_agent(app, [recording], plain, self._workspace.settings, quiet=True)
        return code_differs(self._original, recording, outcome)

    def _compared(self, recording: Recording, outcome: Outcome) -> AttemptResult:
        model, given = self._experiment.model, self._original.tree[0].input
        if given and given.stand_in:
            outcome.notes.append("The run's input had no JSON form, so the replay used its stand-in.")
        turns = [span for span in outcome.spans if span.kind == "model"]
        if model and turns and all(span.requested_model != model for span in turns):
            raise BacktrailError(
                "--model changed nothing: give the @backtrail.model function a `model` parameter."
            )
        name, tree = self._store(outcome)
        outcome.changed_data += changed_by_hash(self._original, recording.calls, outcome, tree)
        comparison = ReplayComparison(self._original, recording.calls, outcome, tree)
        attempt = self._closed(outcome, name, comparison.steps())
        attempt.divergence, attempt.changed_data = comparison.diverging(), comparison.changed_data()
        return attempt

    def _store(self, outcome: Outcome) -> tuple[str, list[Span]]:
        """Its name and masked tree. The root stays open until the result is known."""
        root, *others = outcome.spans
        root.sensitive = [*(root.sensitive or ()), *self._masked_values]
        for span in outcome.spans:
            span.mask = tuple(dict.fromkeys(span.mask + self._masked_keys))
        self._workspace.pipeline.write([structs.replace(root, status="open"), *others])
        if not self._workspace.deliver(math.inf, STALL_SECONDS):
            raise StoreUnavailable("The server did not take the replay. `backtrail doctor` says why.")
        view = show(self._workspace, root.run)
        view.spans[0].status = root.status
        return view.run.name, view.spans

    def _closed(self, outcome: Outcome, name: str, steps: list[ReplayStep]) -> AttemptResult:
        root, experiment = outcome.spans[0], self._experiment
        differs = any(step.result != "same" for step in steps)
        result: Result = "diverged" if outcome.divergence else "different" if differs else "same"
        assert root.info
        tags = {"result": result, "model": experiment.model, "prompt": " ".join(experiment.prompts)}
        root.info = structs.replace(root.info, tags={key: tag for key, tag in tags.items() if tag})
        self._workspace.pipeline.write([root])
        masked = self._masking(outcome)
        return AttemptResult(
            run=root.run,
            name=name,
            result=result,
            steps=steps,
            divergence=Diverging(masked(outcome.divergence.what)) if outcome.divergence else None,
            refusals=list(map(masked, outcome.refusals)),
            notes=outcome.notes,
            cost=outcome.cost,
        )

    def _masking(self, outcome: Outcome) -> Callable[[str], str]:
        memory = self._workspace.pipeline.memory_of(outcome.spans[0])
        return lambda text: self._workspace.masker.text(text, memory)[0]

    def _judged(self, outcomes: Sequence[Outcome], tries: list[AttemptResult], varied: list[Cause]) -> Replay:
        shown = max(tries, key=lambda each: _FURTHER.index(each.result))
        verdict = judge(self._experiment, varied, outcomes, tries, shown)
        costs = [each.cost for each in tries]
        return Replay(
            **structs.asdict(shown),
            original=self._original.run.id,
            verdict=verdict.text,
            causes=verdict.causes,
            next=verdict.next,
            tries=tries,
            total_cost=None if None in costs else round(sum(filter(None, costs)), 12),
        )
