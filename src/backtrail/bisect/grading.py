"""Says whether a run is right, by the checks of an eval case."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from backtrail.errors import BacktrailError
from backtrail.evals.case import Check, Expect
from backtrail.evals.checks import Checker
from backtrail.evals.files import parse_section, read_case
from backtrail.evals.judge import Judge, Undecided
from backtrail.evals.recordings import trajectory_in
from backtrail.evals.report_values import ReportMasker
from backtrail.evals.trajectory import Trajectory, forbidden_calls, least_scores, mismatches
from backtrail.replay.original import Original
from backtrail.replay.recording import Outcome
from backtrail.settings import Settings
from backtrail.trace.values import decode


class TryResult(NamedTuple):
    is_right: bool | None
    why: str | None = None  # it could not be checked
    unanswered: str | None = None  # the call that had no recorded reply, if that is why


def read_expectations(texts: Sequence[str], checks: Sequence[str], case: Path | None) -> list[Expect]:
    """Read `--expect`, `--check` and `--case`."""
    if not all(texts):
        raise BacktrailError("--expect needs a text that the right answer holds.")
    found = [Expect(result=[Check(contains=text)]) for text in texts]
    for check in checks:
        given = parse_section(check.encode(), "--check", dict)
        if given and given.keys().isdisjoint(Expect.__struct_encode_fields__):
            found.append(Expect(result=[parse_section(check.encode(), "--check", Check)]))
        else:
            found.append(parse_section(check.encode(), "--check", Expect))
    if case:
        found.append(read_case(case).expect or Expect())
    if not found or any(each.is_empty for each in found):
        raise BacktrailError(
            "Say what right looks like: --expect TEXT, --check 'pattern: REGEX', or --case with a file that "
            "has checks."
        )
    return found


class Grader:
    def __init__(self, expected: Sequence[Expect], wrong: Original, judge: Judge, settings: Settings) -> None:
        self._expected = expected
        self._wrong = wrong
        self._project = settings.project
        self._judge = judge
        self._report = ReportMasker(None, settings.privacy)

    def replayed(self, outcome: Outcome) -> TryResult:
        trajectory, error, recorded = (
            trajectory_in(outcome),
            outcome.spans[0].error,
            self._wrong.tree[0].error,
        )
        if any(any(forbidden_calls(expect, trajectory)) for expect in self._expected):
            return TryResult(False)
        if divergence := outcome.divergence:
            names = {span.id: span.name for span in outcome.spans if divergence.why == "unanswered"}
            return TryResult(None, divergence.what, names.get(divergence.span or ""))
        if failure := outcome.live_model_failure:
            return TryResult(None, f"the live model call failed with {failure.type}")
        if outcome.lost:
            return TryResult(None, f"the request could not keep {', '.join(outcome.lost)}")
        is_new_error = error and error.type != (recorded and recorded.type)
        if error and is_new_error and outcome.stop == "error":  # more likely a misfit than a wrong answer
            refused = ", after the sandbox refused it something" if outcome.refusals else ""
            return TryResult(None, f"the agent raised {error.type}{refused}")
        return self._grade(trajectory, outcome.output)

    def recorded(self, run: Original) -> TryResult:
        calls = [call for call in run.recording().calls if call.kind == "tool" and not call.nested]
        path = Trajectory(calls=calls, turns=run.run.turns, stop=run.run.stop, scores=least_scores(run.tree))
        return self._grade(path, run.whole(run.tree[0].output))

    def _grade(self, trajectory: Trajectory, output: bytes | None) -> TryResult:
        expected = self._expected
        if trajectory.stop == "error" and all(expect.stop != "error" for expect in expected):
            return TryResult(False)
        if any(any(mismatches(expect, trajectory, self._report)) for expect in expected):
            return TryResult(False)
        given = decode(self._wrong.whole(self._wrong.tree[0].input) or b"null")
        checker = Checker(given, trajectory.calls, self._report, self._judge, self._project)
        for check in (check for expect in expected for check in expect.result):
            try:
                if checker.decide(check, decode(output or b"null")):
                    return TryResult(False)
            except Undecided as why:  # any other check only finds that the result has another form
                return (
                    TryResult(None, self._report.text(str(why)))
                    if check.function or check.judge
                    else TryResult(False)
                )
        return TryResult(True)
