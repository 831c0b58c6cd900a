"""Carries out a replay: runs it, stores it, compares it with the original, and gives a verdict."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from msgspec import structs

from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.replay.decisions import call_text
from backtrail.replay.model_runner import checked_url
from backtrail.replay.original import Original, load_original
from backtrail.replay.recording import Experiment, Outcome, Recording
from backtrail.replay.results import AttemptResult, Cause, DivergenceReport, Replay, ReplayStep, Result
from backtrail.replay.runner import run_agent
from backtrail.replay.steps import ReplayComparison, changed_by_hash
from backtrail.replay.verdict import code_differs, decide, what_varied
from backtrail.replay.without_code import Progress, TurnReplay
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Span
from backtrail.trace.summary import run_name
from backtrail.trace.tree import build_tree
from backtrail.workspace import STALL_SECONDS, Workspace

_BATCH_BYTES = 2**21
_BY_SEVERITY: tuple[Result, ...] = ("same", "different", "diverged")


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
    replayer = _Replayer(workspace, original, experiment)
    found = replayer.with_code(app, times) if app else replayer.without_code(times, progress)
    if not workspace.deliver(math.inf, STALL_SECONDS):
        raise StoreUnavailable("The server did not accept the replay. `backtrail doctor` says why.")
    return found


def _batches(spans: Iterable[RawSpan]) -> Iterator[list[RawSpan]]:
    """Split the spans by size, since masking takes several times the memory of the values in a batch."""
    batch, size = [], 0
    for span in spans:
        batch.append(span)
        size += sum(len(value) for value in (span.input, span.output) if isinstance(value, bytes))
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _ended_early(original: Original, outcome: Outcome) -> bool:
    return bool(outcome.divergence or (outcome.spans[0].error and not original.tree[0].error))


def _listed_app(workspace: Workspace, original: Original, experiment: Experiment) -> str | None:
    agent = original.run.agent
    app = workspace.settings.agents.get(agent)
    if app is None and not experiment.asks_model:
        raise BacktrailError(
            f'Say where the agent\'s code is: --app MODULE:FUNCTION, or `{agent} = "MODULE:FUNCTION"` under '
            "[agents] in backtrail.toml. Or replay without the code: --model NAME --base-url URL."
        )
    return None if experiment.base_url and original.uninterceptable() else app


class _Replayer:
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
        # A run that failed early may not have reached the prompt, and its failure says more.
        for outcome in outcomes:
            if (unused := outcome.unused_option(experiment)) and not (
                outcome.unused_prompt and _ended_early(original, outcome)
            ):
                raise BacktrailError(unused)
        tries = [self._compare(recording, outcome) for outcome in outcomes]
        varied = what_varied(original, experiment, outcomes)
        if any(each.result != "same" for each in tries) and self._code_differs(
            app, recording, outcomes[0], varied
        ):
            varied.append("code")
        return self._with_verdict(outcomes, tries, varied)

    def without_code(self, times: int, progress: Progress) -> Replay:
        if self._experiment.live_reads:
            raise BacktrailError("--live-reads needs the agent's code. Name it with --app MODULE:FUNCTION.")
        turns = TurnReplay(self._original, self._experiment, self._workspace.settings)
        outcomes, tries = [], []
        for _ in range(times):
            outcomes.append(outcome := turns.run(progress))
            name, tree = self._store(outcome)
            tries.append(self._finish(outcome, name, turns.steps(outcome, tree)))
        return self._with_verdict(outcomes, tries, what_varied(self._original, self._experiment, outcomes))

    def _code_differs(self, app: str, recording: Recording, outcome: Outcome, varied: list[Cause]) -> bool:
        """Check the code too, with a control run on recorded replies. That run is free and is not stored."""
        experiment = self._experiment
        if not (experiment.asks_model or varied):
            return True
        if experiment.asks_model or experiment.live_reads:
            plain = Experiment(timeout_s=experiment.timeout_s)
            [(_, outcome)] = run_agent(app, [recording], plain, self._workspace.settings, quiet=True)
        return code_differs(self._original, recording, outcome)

    def _compare(self, recording: Recording, outcome: Outcome) -> AttemptResult:
        if (given := self._original.tree[0].input) and given.stand_in:
            outcome.notes.append("The run's input had no JSON form, so the replay used a description of it.")
        name, tree = self._store(outcome)
        outcome.changed_data += changed_by_hash(self._original, recording.calls, outcome, tree)
        comparison = ReplayComparison(self._original, recording.calls, outcome, tree)
        attempt = self._finish(outcome, name, comparison.steps())
        attempt.divergence, attempt.changed_data = comparison.divergence(), comparison.changed_data()
        return attempt

    def _store(self, outcome: Outcome) -> tuple[str, list[Span]]:
        """Store the spans, and return the run's name and masked tree. The root stays open for its result."""
        root, *others = outcome.spans
        root.sensitive = [*(root.sensitive or ()), *self._masked_values]
        for span in outcome.spans:
            span.mask = tuple(dict.fromkeys(span.mask + self._masked_keys))
        pipeline, live = self._workspace.pipeline, set(outcome.live)
        spans = chain([structs.replace(root, status="open")], map(outcome.restored, others))
        # A live call may reveal a personal value that an earlier batch holds too.
        pipeline.learn(structs.replace(span, input=None) for span in others if span.id in live)
        tree = build_tree([span for batch in _batches(spans) for span in pipeline.write(batch)])
        tree[0].status = root.status
        assert root.started_at
        return run_name(self._original.run.agent, root.started_at, root.run), tree

    def _finish(self, outcome: Outcome, name: str, steps: list[ReplayStep]) -> AttemptResult:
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
            divergence=DivergenceReport(masked(outcome.divergence.what)) if outcome.divergence else None,
            refusals=list(map(masked, outcome.refusals)),
            notes=[*outcome.notes, *filter(None, [outcome.unused_prompt])],
            cost=outcome.cost,
        )

    def _masking(self, outcome: Outcome) -> Callable[[str], str]:
        memory = self._workspace.pipeline.memory_of(outcome.spans[0])
        return lambda text: self._workspace.masker.text(text, memory)[0]

    def _with_verdict(
        self, outcomes: Sequence[Outcome], tries: list[AttemptResult], varied: list[Cause]
    ) -> Replay:
        shown = max(tries, key=lambda each: _BY_SEVERITY.index(each.result))
        verdict = decide(self._experiment, varied, outcomes, tries, shown)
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
