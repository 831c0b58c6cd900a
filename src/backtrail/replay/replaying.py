"""Carries out a replay: runs it, stores it, compares it with the original, and gives a verdict."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from msgspec import structs

from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.privacy.pseudonyms import withheld_in
from backtrail.render.formatting import clipped
from backtrail.replay.decisions import call_text
from backtrail.replay.fresh_values import repeats
from backtrail.replay.model_runner import checked_url
from backtrail.replay.original import Original, load_original
from backtrail.replay.recording import Experiment, Outcome, Recording, total_cost
from backtrail.replay.results import AttemptResult, Cause, DivergenceReport, Replay, ReplayStep, Result
from backtrail.replay.runner import run_agent
from backtrail.replay.starting_point import StartingPoint, start_at
from backtrail.replay.steps import ReplayComparison, changed_by_hash
from backtrail.replay.verdict import calls_differ, code_differs, compare_scores, decide, what_varied
from backtrail.replay.without_code import Progress, TurnReplay
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Span
from backtrail.trace.summary import run_name
from backtrail.trace.tree import build_tree
from backtrail.workspace import STALL_SECONDS, Workspace

_BATCH_BYTES = 2**21
_ONLY_HISTORY = (
    "No tool ran live, and what earlier requests read stays as recorded. To read that again, use `eval add` "
    "and `eval update`."
)
_BY_SEVERITY: tuple[Result, ...] = ("same", "different", "diverged")


def replay(
    workspace: Workspace,
    run: str,
    experiment: Experiment,
    *,
    app: str | None = None,
    no_code: bool = False,
    start: StartingPoint | None = None,
    times: int = 1,
    progress: Progress = lambda *_: None,
) -> Replay:
    if no_code and app:
        raise BacktrailError("--app and --no-code exclude each other. Leave one out.")
    if experiment.base_url:
        checked_url(experiment.base_url)
    original = load_original(workspace, run)
    app = None if no_code else app or _listed_app(workspace, original, experiment)
    if start and not app:
        raise BacktrailError("--from needs the agent's code. Name it with --app MODULE:FUNCTION.")
    replayer = _Replayer(
        workspace, original, structs.replace(experiment, live_model=True) if start else experiment
    )
    found = replayer.with_code(app, times, start) if app else replayer.without_code(times, progress)
    if not workspace.deliver(math.inf, STALL_SECONDS):
        raise StoreUnavailable("The server did not accept the replay. `backtrail doctor` says why.")
    return found


def recording_for_code(original: Original) -> Recording:
    """Return the run's recording. Raises if running its code would make a call that nothing intercepts."""
    if call := original.uninterceptable():
        how = "@backtrail.tool" if call.kind == "tool" else "@backtrail.model or backtrail.wrap"
        raise BacktrailError(
            f"The {call.kind} call {call_text(call)} did not pass through Backtrail, so a replay "
            f"could not keep it from really running. Either decorate it ({how}) and record the run "
            "again, or replay without the code: --no-code --model NAME --base-url URL."
        )
    return original.recording()


def _batches(spans: Iterable[RawSpan]) -> Iterator[list[RawSpan]]:
    """Split the spans by size, since masking takes several times the memory of the values in a batch."""
    batch, size = [], 0
    for span in spans:
        batch.append(span)
        size += sum(len(value) for value in (span.input, span.output) if isinstance(value, bytes))
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
            del span  # before the next one is built
    if batch:
        yield batch


def _ended_early(original: Original, outcome: Outcome) -> bool:
    return bool(outcome.divergence or (outcome.spans[0].error and not original.tree[0].error))


def _check_start(recording: Recording, outcome: Outcome) -> None:
    """Raise unless the replay got to the chosen call and changed it."""
    start, divergence = recording.start, outcome.divergence
    if divergence and divergence.why == "not_changed":
        raise BacktrailError(divergence.what)
    if start is None:
        return
    name = recording.calls[start.place].name
    if start.place not in outcome.matches.values():
        raise BacktrailError(
            f"The replay never got to that call of {name}, so nothing was tried. Replay without --from "
            "to see where today's code leaves the recorded run."
        )
    if (start.arguments or start.reply is not None) and not outcome.edited:
        if start.arguments and (undeclared := outcome.undeclared_tools()):
            raise BacktrailError(undeclared[0])
        raise BacktrailError(f"A replay cannot change that call of {name}. Start from another span.")


def _if_nothing_was_read(original: Original, outcome: Outcome) -> list[str]:
    """Return a note if no tool ran live, in a run that may rest on what an earlier one read."""
    has_read = any(span.kind == "tool" and span.id in outcome.live for span in outcome.spans)
    return [_ONLY_HISTORY] if not has_read and original.continues_conversation() else []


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
        self._from: str | None = None  # the name of the call that `--from` chose
        # A replay skips the tools' bodies, and with them their calls of `sensitive()`.
        self._sensitive = original.private("values")
        self._masked_values = original.masked_values()
        self._masked_keys = tuple(original.private("keys"))

    def with_code(self, app: str, times: int, start: StartingPoint | None) -> Replay:
        original, experiment, settings = self._original, self._experiment, self._workspace.settings
        recording = recording_for_code(original)
        played = start_at(original, recording, start, experiment.live_reads) if start else recording
        if played.start:
            self._from = played.calls[played.start.place].name
        outcomes = [outcome for _, outcome in run_agent(app, [played] * times, experiment, settings)]
        for outcome in outcomes:
            _check_start(played, outcome)
            # A run that failed early may not have reached the prompt, and its failure says more.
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
            if varied == ["code"] and not experiment.is_live:
                self._note_if_result_varies(app, recording, outcomes)
        for outcome, attempt in zip(outcomes, tries, strict=True):
            self._store_result(outcome, attempt, varied)
        return self._with_verdict(outcomes, tries, varied)

    def without_code(self, times: int, progress: Progress) -> Replay:
        if self._experiment.live_reads:
            raise BacktrailError("--live-reads needs the agent's code. Name it with --app MODULE:FUNCTION.")
        turns = TurnReplay(self._original, self._experiment, self._workspace.settings)
        outcomes, tries = [], []
        for _ in range(times):
            outcomes.append(outcome := turns.run(progress))
            name, tree = self._store(outcome)
            tries.append(self._result(outcome, name, turns.steps(outcome, tree)))
            self._store_result(outcome, tries[-1], what_varied(self._original, self._experiment, [outcome]))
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

    def _note_if_result_varies(self, app: str, recording: Recording, outcomes: list[Outcome]) -> None:
        """Where only the result differs, find out whether the code gives a new one each time."""
        first, *others = outcomes
        recorded = self._original.whole(self._original.tree[0].output)
        if calls_differ(self._original, recording, first) or not (recorded and first.output):
            return
        if not others:
            again = run_agent(app, [recording], self._experiment, self._workspace.settings, quiet=True)
            others = [outcome for _, outcome in again]
        varies = not all(
            repeats(each.output, first.output, recording, structs.replace(each.fresh, pairs=set()))
            for each in others
        )
        for outcome in outcomes:
            outcome.varies = varies

    def _compare(self, recording: Recording, outcome: Outcome) -> AttemptResult:
        if (given := self._original.tree[0].input) and given.stand_in and not outcome.input_remade:
            outcome.notes.append("The run's input had no JSON form, so the replay used a description of it.")
        if b"<confidential:" in (recording.input or b""):
            outcome.notes.append("The run's input came without its confidential text.")
            outcome.inexact = outcome.inexact or "Make an eval case of the run, and fill in its blanks."
        if refused := _refused_for_a_pseudonym(recording, outcome):
            outcome.notes.append(f"The arguments of {refused} came without their credentials.")
            outcome.inexact = outcome.inexact or "Make an eval case of the run, and fill in its blanks."
        name, tree = self._store(outcome)
        outcome.changed_data += changed_by_hash(self._original, recording.calls, outcome, tree)
        comparison = ReplayComparison(self._original, recording, outcome, tree)
        attempt = self._result(outcome, name, comparison.steps())
        attempt.divergence, attempt.changed_data = comparison.divergence(), comparison.changed_data()
        if self._experiment.live_reads and not self._from:
            attempt.notes += outcome.undeclared_tools() or _if_nothing_was_read(self._original, outcome)
        return attempt

    def _store(self, outcome: Outcome) -> tuple[str, list[Span]]:
        """Store the spans, and return the run's name and masked tree. The root stays open for its result."""
        root, *others = outcome.spans
        root.sensitive = [*(root.sensitive or ()), *self._sensitive]
        for span in outcome.spans:
            span.mask = tuple(dict.fromkeys(span.mask + self._masked_keys))
        pipeline, live = self._workspace.pipeline, set(outcome.live)
        pipeline.memory_of(root).add_found(self._masked_values)
        spans = chain([structs.replace(root, status="open")], map(outcome.restored, others))
        # A live call may reveal a personal value that an earlier batch holds too.
        pipeline.learn(structs.replace(span, input=None) for span in others if span.id in live)
        tree = build_tree(list(chain.from_iterable(map(pipeline.write, _batches(spans)))))
        tree[0].status = root.status
        assert root.started_at
        return run_name(self._original.run.agent, root.started_at, root.run), tree

    def _store_result(self, outcome: Outcome, attempt: AttemptResult, varied: list[Cause]) -> None:
        """End the stored run, with tags that say how this try went."""
        root, experiment = outcome.spans[0], self._experiment
        scores = (score for step in attempt.steps for score in step.scores)
        tags = {
            "result": attempt.result,
            "verdict": decide(self._original, experiment, varied, [outcome], [attempt], attempt).text,
            "scored": attempt.scored,
            "scores": clipped(", ".join(str(score) for score in scores if score.now != score.was)),
            "model": experiment.model,
            "prompt": " ".join(experiment.prompts),
            "from": self._from,
        }
        assert root.info
        root.info = structs.replace(root.info, tags={key: tag for key, tag in tags.items() if tag})
        self._workspace.pipeline.write([root])

    def _result(self, outcome: Outcome, name: str, steps: list[ReplayStep]) -> AttemptResult:
        differs = any(step.result != "same" for step in steps)
        result: Result = "diverged" if outcome.divergence else "different" if differs else "same"
        masked = self._masking(outcome)
        return AttemptResult(
            run=outcome.spans[0].run,
            name=name,
            result=result,
            steps=steps,
            scored=compare_scores(steps),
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
        verdict = decide(self._original, self._experiment, varied, outcomes, tries, shown)
        return Replay(
            **structs.asdict(shown),
            original=self._original.run.id,
            verdict=verdict.text,
            causes=verdict.causes,
            next=verdict.next,
            tries=tries,
            total_cost=total_cost([each.cost for each in tries]),
        )


def _refused_for_a_pseudonym(recording: Recording, outcome: Outcome) -> str | None:
    """Return the first call that was not made again, if a credential in its arguments may be why.

    A pseudonym does not pass for a PIN, or for a password of a certain length.
    """
    made = set(outcome.matches.values())
    missed = next(
        (call for place, call in enumerate(recording.calls) if place not in made and not call.nested), None
    )
    return missed.name if missed and missed.kind == "tool" and withheld_in(missed.input or b"") else None
