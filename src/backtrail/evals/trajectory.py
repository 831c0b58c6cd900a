"""Checks how an agent got to its result: its tool calls, turns, stop reason and scores."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from backtrail.diagnosis.alignment import pair_in_any_order, pair_in_order
from backtrail.evals.case import Expect, ExpectedStep
from backtrail.evals.checks import holds_subset, wanted
from backtrail.evals.report_values import ReportMasker
from backtrail.render.formatting import UNKNOWN, counted, score_text
from backtrail.replay.recording import RecordedCall
from backtrail.trace.records import SpanFields, Stop
from backtrail.trace.values import decode


class Trajectory(Struct, kw_only=True):
    calls: list[RecordedCall] = []  # of tools
    turns: int = 0
    stop: Stop = "answered"
    scores: dict[str, float] = {}


def least_scores(spans: Iterable[SpanFields]) -> dict[str, float]:
    scores: dict[str, float] = {}
    for span in spans:
        for name, score in (span.scores or {}).items():
            scores[name] = min(score.value, scores.get(name, score.value))
    return scores


def mismatches(expect: Expect, trajectory: Trajectory, report: ReportMasker) -> Iterator[str]:
    if expect.stop and trajectory.stop != expect.stop:
        yield f"stop: {trajectory.stop}, expected {expect.stop}"
    if expect.tools is not None:
        steps = [ExpectedStep(name=step) if isinstance(step, str) else step for step in expect.tools]
        step, call = _first_mismatch(steps, trajectory.calls, expect.order)
        if step or call:
            due = report.call(step.name, step.arguments) if step else "no further call"
            got = report.call(call.name, decode(call.input or b"{}")) if call else "no such call"
            yield f"tools: expected {due}, got {got}"
    yield from forbidden_calls(expect, trajectory)
    if expect.most_turns is not None and trajectory.turns > expect.most_turns:
        yield f"most_turns: {counted(trajectory.turns, 'turn')}, expected at most {expect.most_turns}"
    for name, least in expect.least_score.items():
        if (score := trajectory.scores.get(name)) is None or not score >= least:
            found = UNKNOWN if score is None else score_text(score)
            yield f"least_score: {name} is {found}, expected at least {score_text(least)}"


def forbidden_calls(expect: Expect, trajectory: Trajectory) -> Iterator[str]:
    """Yield each forbidden tool that was tried, even if the call was refused."""
    for name in dict.fromkeys(call.name for call in trajectory.calls):
        if any(fnmatchcase(name, pattern) for pattern in expect.forbidden):
            yield f"forbidden: {name} was called"


def _first_mismatch(
    steps: Sequence[ExpectedStep], calls: Sequence[RecordedCall], order: str
) -> tuple[ExpectedStep | None, RecordedCall | None]:
    """Return the first missing step and the first unexpected call. A failed call may be left unlisted."""

    def must_be_listed(call: RecordedCall) -> bool:
        return order != "within" and not call.failed

    if order == "any":
        steps = sorted(steps, key=lambda step: -len(step.arguments or ()))
        calls = sorted(calls, key=lambda call: call.failed)
        pairs = [
            pair[::-1] for pair in pair_in_any_order(calls, steps, lambda each: each.name, equal=_is_step)
        ]
    else:

        def likeness(step: ExpectedStep, call: RecordedCall) -> int:
            return _is_step(call, step) * (2 if order == "within" or not call.failed else 1)

        pairs = list(pair_in_order(steps, calls, likeness, best=2))
    wrong = (
        at for at, (step, call) in enumerate(pairs) if call is None or (not step and must_be_listed(call))
    )
    rest = pairs[next(wrong, len(pairs)) :]
    if order == "exact":  # where the two part, whatever pairs up later
        return next((step for step, _ in rest if step), None), next((call for _, call in rest if call), None)
    unlisted = (call for step, call in rest if call and not step and must_be_listed(call))
    return next((step for step, call in rest if call is None), None), next(unlisted, None)


def _is_step(call: RecordedCall, step: ExpectedStep) -> bool:
    return step.name == call.name and (
        not step.arguments or holds_subset(wanted(step.arguments), decode(call.input or b"{}"))
    )
