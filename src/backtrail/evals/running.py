"""Running cases, and judging each. It needs no store and no keys."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec import UNSET, Struct

from backtrail.api.evals import CaseResult
from backtrail.errors import BacktrailError
from backtrail.evals.case import Expect
from backtrail.evals.checks import Checker, Judge
from backtrail.evals.files import CaseFile
from backtrail.evals.recordings import recording_of, trajectory_in
from backtrail.evals.report_values import Shown
from backtrail.evals.tool_loop import LiveModel, ToolLoop
from backtrail.evals.trajectory import Trajectory, forbidden_calls, mismatches
from backtrail.render.formatting import counted
from backtrail.replay.endpoint import checked_url
from backtrail.replay.recording import Experiment, Outcome
from backtrail.replay.runner import run_agent
from backtrail.settings import Settings

_NOTHING_TO_CHECK = "expect: there is nothing to check; say what is right in the case's file"


class Plan(Struct, kw_only=True):
    experiment: Experiment = Experiment()
    app: str | None = None
    judge_model: str | None = None
    judge_url: str | None = None
    strict: bool = False  # a recorded reply to another request fails the case
    jobs: int = 4


def run_cases(cases: Sequence[CaseFile], plan: Plan, settings: Settings) -> list[CaseResult]:
    """In the order given. Raises for what is wrong with the plan, and not with one case."""
    return _Running(plan, settings).results(cases)


class _Running:
    def __init__(self, plan: Plan, settings: Settings) -> None:
        for url in filter(None, (plan.experiment.base_url, plan.judge_url)):
            checked_url(url)
        self._plan = plan
        self._settings = settings
        self._judge = Judge(plan.judge_model, plan.judge_url or plan.experiment.base_url)

    def results(self, cases: Sequence[CaseFile]) -> list[CaseResult]:
        experiment = self._plan.experiment
        checkable = [each for each in cases if each.case.expect and not each.case.expect.is_empty]
        by_app: defaultdict[str, list[CaseFile]] = defaultdict(list)
        for each in checkable:
            if not each.case.conversation:
                by_app[self._app(each)].append(each)
        talks = [each for each in checkable if each.case.conversation]
        partner = LiveModel(experiment, self._settings) if talks and experiment.asks_model else None
        pool = ThreadPoolExecutor(self._plan.jobs)
        try:
            judged = [pool.submit(self._converse, each, partner) for each in talks]
            for app, group in by_app.items():
                judged += [
                    pool.submit(self._judged, each, conduct) for each, conduct in self._play(app, group)
                ]
            done = {result.name: result for result in (future.result() for future in judged)}
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [
            done.get(each.name)
            or CaseResult(name=each.name, passed=False, why=[_NOTHING_TO_CHECK], run=each.case.run)
            for each in cases
        ]

    def _app(self, each: CaseFile) -> str:
        agent = each.case.agent
        if app := self._plan.app or self._settings.agents.get(agent):
            return app
        raise BacktrailError(
            f"{each.file} needs its agent's code: give --app MODULE:FUNCTION, or put "
            f'`{agent} = "MODULE:FUNCTION"` under [agents] in backtrail.toml.'
        )

    def _play(self, app: str, group: list[CaseFile]) -> Iterator[tuple[CaseFile, Trajectory]]:
        plan, waiting = self._plan, dict(enumerate(group))
        recordings = [recording_of(each.case) for each in group]
        try:
            for place, outcome in run_agent(
                app, recordings, plan.experiment, self._settings, concurrency=plan.jobs
            ):
                yield waiting.pop(place), self._conduct(outcome)
        except BacktrailError as error:
            if len(group) == 1:
                raise BacktrailError(f"{group[0].file}: {error}") from error
            for each in waiting.values():  # alone, to learn which of them it was
                yield from self._play(app, [each])

    def _conduct(self, outcome: Outcome) -> Trajectory:
        conduct, model = trajectory_in(outcome), self._plan.experiment.model
        turns = [span for span in outcome.spans if span.kind == "model"]
        if model and turns and all(span.requested_model != model for span in turns):
            conduct.broke_off = (
                "--model changed nothing: give the @backtrail.model function a `model` parameter"
            )
        return conduct

    def _converse(self, each: CaseFile, partner: LiveModel | None) -> CaseResult:
        try:
            conduct = ToolLoop(each.case, partner).play()
        except BacktrailError as error:
            conduct = Trajectory(broke_off=str(error), cost=None)
        return self._judged(each, conduct)

    def _judged(self, each: CaseFile, conduct: Trajectory) -> CaseResult:
        shown = Shown(each.case, self._settings.privacy)
        why, notes = list(self._faults(each, conduct, shown)), list(map(shown.text, conduct.notes))
        if conduct.stale_turns:
            (why if self._plan.strict else notes).append(
                f"The model's request is not the recorded one in {counted(conduct.stale_turns, 'turn')}, "
                "so its recorded reply may not hold. --model or --live-model asks it anew."
            )
        return CaseResult(
            name=each.name,
            passed=not why,
            why=why,
            run=each.case.run,
            seconds=round(conduct.seconds, 3),
            cost=conduct.cost,
            notes=notes,
            version=conduct.version and shown.text(conduct.version),
        )

    def _faults(self, each: CaseFile, conduct: Trajectory, shown: Shown) -> Iterator[str]:
        case, expect = each.case, each.case.expect or Expect()
        if conduct.broke_off:
            yield from forbidden_calls(expect, conduct)
            yield f"diverged: {shown.text(conduct.broke_off)}"
            for label, call in (("called", conduct.unanswered), ("recorded", conduct.nearest)):
                if call:
                    yield f"{label}: {shown.call(call.name, call.arguments)}"
        elif conduct.stop == "error" and expect.stop != "error":
            yield f"the agent raised {shown.text(conduct.error or 'an error')}"
        else:
            yield from mismatches(expect, conduct, shown)
            asked = [
                message
                for given in case.conversation
                for message in given.messages
                if message.get("role") == "user"
            ]
            checker = Checker(
                asked if case.input is UNSET else case.input, shown, self._judge, self._settings.project
            )
            yield from filter(None, (checker.fault(check, conduct.result) for check in expect.result))
