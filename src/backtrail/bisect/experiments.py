"""Replays with one change put back, as often as it takes to tell its effect from chance."""

from math import comb

from backtrail.bisect.changes import Conditions, SuspectChange
from backtrail.bisect.grading import Grader, TryResult
from backtrail.bisect.results import ExperimentResult
from backtrail.errors import BacktrailError
from backtrail.replay.recording import Outcome
from backtrail.replay.runner import run_agent
from backtrail.replay.sandbox.refusals import SandboxUnavailable
from backtrail.settings import Settings

_FIRST_TRIES = 3  # a change that is never right in these is not tried further
_IN_DOUBT = 3  # times as many tries
_BY_CHANCE = 0.01


class ExperimentRunner:
    """Runs and grades replays, which are not stored."""

    def __init__(self, app: str, grader: Grader, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self.grader = grader
        self.costs: list[float | None] = []

    def run(self, setup: Conditions, times: int = 1) -> list[Outcome]:
        recordings = [setup.recording] * times
        played = run_agent(
            self._app, recordings, setup.experiment, self._settings, code=setup.code, quiet=True
        )
        outcomes = [outcome for _, outcome in played]
        self.costs += (outcome.cost for outcome in outcomes)
        return outcomes


class Tries:
    """The tries of one change so far."""

    def __init__(self, replayer: ExperimentRunner, change: SuspectChange) -> None:
        self._replayer = replayer
        self._change = change
        self._grades: list[TryResult] = []
        self.asked_model = False

    @property
    def right(self) -> int:
        return sum(grade.is_right is True for grade in self._grades)

    @property
    def checked(self) -> int:
        return sum(grade.is_right is not None for grade in self._grades)

    @property
    def unchecked(self) -> TryResult | None:
        """Return the first try that could not be checked, if at least half could not."""
        unchecked = [grade for grade in self._grades if grade.is_right is None]
        return unchecked[0] if unchecked and len(unchecked) >= self.checked else None

    def extend_to(self, times: int) -> None:
        assert self._change.setup
        if (missing := times - len(self._grades)) <= 0:
            return
        try:
            outcomes = self._replayer.run(self._change.setup, missing)
        except SandboxUnavailable:
            raise
        except BacktrailError as error:  # such as old code that cannot be imported
            self._grades += [TryResult(None, str(error))] * missing
            return
        for outcome in outcomes:
            grade = self._replayer.grader.replayed(outcome)
            missed = grade.is_right is not None and self._change.missed(outcome)
            self._grades.append(TryResult(None, missed) if missed else grade)
            self.asked_model |= any(
                span.kind == "model" and span.id in outcome.live for span in outcome.spans
            )


def try_change(
    replayer: ExperimentRunner, change: SuspectChange, control: Tries, times: int
) -> ExperimentResult:
    """Put one change back. Where a live model is asked, it must do better than the control."""
    result = ExperimentResult(change=change.subject, what=change.what, note=change.note)
    if change.setup is None:
        return result
    tries = Tries(replayer, change)
    tries.extend_to(1)
    if tries.asked_model:
        tries.extend_to(min(times, _FIRST_TRIES))
    passed, obstacle = bool(tries.right), None
    if passed and tries.asked_model:
        passed = _beats(tries, control, times)
        if control.unchecked:
            obstacle = TryResult(None, f"with nothing put back, {control.unchecked.why}")
        elif control.right or not passed:
            result.note = f"with nothing put back, {control.right} of {control.checked} tries are right"
    if obstacle := tries.unchecked or obstacle:
        result.note, result.unanswered = obstacle.why, obstacle.unanswered
    else:
        result.passed, result.tries, result.right = passed, tries.checked, tries.right
    return result


def _beats(tries: Tries, control: Tries, times: int) -> bool:
    for total in (times, times * _IN_DOUBT):
        tries.extend_to(total)
        control.extend_to(total)
        if tries.right * control.checked <= control.right * tries.checked:
            return False
        if chance_of(tries.right, tries.checked, control.right, control.checked) <= _BY_CHANCE:
            return True
    return False


def chance_of(right: int, tries: int, control_right: int, control_tries: int) -> float:
    """Return how likely so many right tries are if the change has no effect: Fisher's one-sided test."""
    all_right = right + control_right
    ways = sum(comb(tries, own) * comb(control_tries, all_right - own) for own in range(right, all_right + 1))
    return ways / comb(tries + control_tries, all_right)
