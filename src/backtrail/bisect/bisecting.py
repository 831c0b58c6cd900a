"""Carries out a bisection: picks the good run and the code to start from, tries each change, and sums up."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from msgspec import structs

from backtrail.bisect.changes import Conditions, SuspectChange, SuspectChanges
from backtrail.bisect.data import ChangedData
from backtrail.bisect.experiments import ExperimentRunner, Tries, try_change
from backtrail.bisect.good_run import find_good_run
from backtrail.bisect.grading import Grader
from backtrail.bisect.repository import Repository
from backtrail.bisect.results import Bisection, ExperimentResult
from backtrail.errors import BacktrailError
from backtrail.evals.case import Expect
from backtrail.evals.judge import Judge
from backtrail.render.formatting import counted, listed
from backtrail.render.outline import short_version
from backtrail.replay.model_runner import checked_url
from backtrail.replay.old_code import OldCode
from backtrail.replay.original import Original, load_original
from backtrail.replay.recording import Experiment, total_cost
from backtrail.replay.replaying import recording_for_code
from backtrail.replay.verdict import code_differs
from backtrail.workspace import Workspace


def bisect(
    workspace: Workspace,
    run: str,
    expected: Sequence[Expect],
    options: Experiment,
    *,
    app: str | None = None,
    good: str | None = None,
    judge: Judge | None = None,
    times: int = 5,
    progress: Callable[[ExperimentResult], None] = lambda _: None,
) -> Bisection:
    """`options` gives the address of the model, the time limit, and whether reads may be live."""
    settings, wrong = workspace.settings, load_original(workspace, run)
    if options.base_url:
        checked_url(options.base_url)
    if not (app := app or settings.agents.get(wrong.run.agent)):
        raise BacktrailError(
            "Say where the agent's code is: --app MODULE:FUNCTION, or "
            f'`{wrong.run.agent} = "MODULE:FUNCTION"` '
            "under [agents] in backtrail.toml."
        )
    # Old code may call a tool a read that has since turned out to write.
    reads = {span.name for span in wrong.tree if span.effect == "read"}
    reads = {name for name in reads if settings.effect_of(name) in (None, "read")}
    today = Conditions(None, recording_for_code(wrong), structs.replace(options, new_reads=tuple(reads)))
    grader = Grader(expected, wrong, judge or Judge(settings), settings)
    if (grade := grader.recorded(wrong)).is_right is not False:
        raise BacktrailError(
            f"{wrong.run.name} cannot be checked: {grade.why}"
            if grade.why
            else f"{wrong.run.name} already passes these checks. Give one that tells right from wrong."
        )
    good_tree, good_values = find_good_run(workspace, wrong, good, grader)
    replayer, results = ExperimentRunner(app, grader, settings), []
    with ExitStack() as folders:
        code = _CodeVersions(Repository(settings.project), folders)
        base, obstacle = code.of_wrong_run(wrong, today, replayer)
        old_code, code_change = code.of_good_run(good_tree.run.version, wrong.run.version, base.code)
        data = ChangedData(workspace, wrong, good_tree, good_values)
        changes = SuspectChanges(wrong, good_tree, good_values, base, old_code, settings.project, data)
        found = [changes.code(code_change.what) if old_code else code_change] if code_change else []
        control = Tries(replayer, SuspectChange("model", "nothing", changes.control()))
        for change in [*found, *changes.others()]:
            tried = replace(change, setup=None, note=obstacle) if obstacle else change
            results.append(try_change(replayer, tried, control, times))
            progress(results[-1])
    return Bisection(
        run=wrong.run.id,
        good_run=good_tree.run.id,
        cause=next((each.change for each in results if each.passed), None),
        verdict=_verdict(results, control),
        experiments=results,
        notes=list(_notes(results, data, options, reads)),
        cost=total_cost(replayer.costs),
    )


class _CodeVersions:
    def __init__(self, repository: Repository, folders: ExitStack) -> None:
        self._repository = repository
        self._folders = folders

    def of_wrong_run(
        self, wrong: Original, today: Conditions, replayer: ExperimentRunner
    ) -> tuple[Conditions, str | None]:
        """Return the code that repeats the wrong run, or why there is none.

        That is its commit, or the working folder, which may hold what was not committed then.
        """
        offline = Experiment(timeout_s=today.experiment.timeout_s)
        usable, problem = None, None
        for code in self._candidates(wrong.run.version):
            try:
                [outcome] = replayer.run(Conditions(code, today.recording, offline))
            except BacktrailError as error:
                problem = problem or error
                continue
            if replayer.grader.replayed(outcome).is_right is False:
                usable = usable or replace(today, code=code)
                if not code_differs(wrong, today.recording, outcome):
                    return replace(today, code=code), None
        if problem and not usable:
            raise problem
        why = "the code at hand does not repeat the wrong run; `backtrail replay` shows where they part"
        return (usable, None) if usable else (today, why)

    def of_good_run(
        self, version: str | None, wrong_version: str | None, base: OldCode | None
    ) -> tuple[OldCode | None, SuspectChange | None]:
        """Return the good run's code if it is at hand, and the change if there is one."""
        repository = self._repository
        had = "uncommitted changes" if version == wrong_version else short_version(wrong_version or "unknown")
        what = f"{short_version(version or 'unknown')} (the run had {had})"
        try:
            commit = repository.commit(version)
            if base:
                is_same = commit == repository.commit(wrong_version)
            else:
                is_same = commit == repository.head and not repository.is_edited
            return (None, None) if is_same else (self._checked_out(commit), SuspectChange("code", what))
        except BacktrailError as error:
            return None, None if version == wrong_version else SuspectChange("code", what, note=str(error))

    def _candidates(self, version: str | None) -> Iterator[OldCode | None]:
        repository, commit = self._repository, None
        with suppress(BacktrailError):
            commit = repository.commit(version)
        if commit and commit != repository.head:
            yield self._checked_out(commit)
        yield None
        if commit and commit == repository.head and repository.is_edited:
            yield self._checked_out(commit)

    def _checked_out(self, commit: str) -> OldCode:
        return self._folders.enter_context(self._repository.checked_out(commit))


def _verdict(results: Sequence[ExperimentResult], control: Tries) -> str:
    if passed := [each for each in results if each.passed]:
        first, *others = passed
        also = f" So it is with {listed([each.what for each in others])}." if others else ""
        return f"{first.change}: the run is right with {first.what}.{also}"
    if not results:
        return "none: no change in code, prompt, model or data was found since the good run."
    untried = sum(each.passed is None for each in results)
    if untried == len(results):
        return "none: no experiment could be made."
    text = "no change that was put back makes the run right"
    if control.right:
        text += f" more often than asking the model again does ({control.right} of {control.checked} tries)"
    return f"none: {text}." + (f" {counted(untried, 'change')} could not be tried." if untried else "")


def _notes(
    results: Sequence[ExperimentResult], data: ChangedData, options: Experiment, reads: set[str]
) -> Iterator[str]:
    if any(each.passed for each in results):
        return
    if reads and not data.has_common_reads:
        yield "The two runs made no read with the same arguments, so their data could not be compared."
    unanswered = {each.unanswered for each in results if each.unanswered}
    if unanswered & reads and not options.live_reads:
        yield "--live-reads runs the reads that have no recorded reply."
    if others := sorted(unanswered - reads):
        yield f"With --good, name a run that called {listed(others)}. A call like it gets its reply."
