"""What an agent did, in the terms that a case expects."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from backtrail.evals.case import Expect, ExpectedStep
from backtrail.evals.checks import holds_subset, wanted
from backtrail.evals.report_values import Shown
from backtrail.render.formatting import counted, number
from backtrail.trace.records import SpanFields, Stop


class TrajectoryCall(Struct):
    """A tool call."""

    name: str
    arguments: Any
    failed: bool = False


class Trajectory(Struct, kw_only=True):
    result: Any = None
    calls: list[TrajectoryCall] = []
    turns: int = 0
    stop: Stop = "answered"
    scores: dict[str, float] = {}
    error: str | None = None  # that the agent ended with
    broke_off: str | None = None  # why the case could not be played to its end
    unanswered: TrajectoryCall | None = None
    nearest: TrajectoryCall | None = None
    stale_turns: int = 0  # got the recorded reply to another request
    notes: list[str] = []
    seconds: float = 0
    cost: float | None = 0
    version: str | None = None  # of the code


def least_scores(spans: Iterable[SpanFields]) -> dict[str, float]:
    scores: dict[str, float] = {}
    for span in spans:
        for name, score in (span.scores or {}).items():
            scores[name] = min(score.value, scores.get(name, score.value))
    return scores


def mismatches(expect: Expect, conduct: Trajectory, shown: Shown) -> Iterator[str]:
    if expect.stop and conduct.stop != expect.stop:
        yield f"stop: {conduct.stop}, expected {expect.stop}"
    if expect.tools is not None:
        steps = [ExpectedStep(name=step) if isinstance(step, str) else step for step in expect.tools]
        calls, order = conduct.calls, expect.order
        step, call = (
            _in_any_order(steps, calls) if order == "any" else _in_order(steps, calls, order == "within")
        )
        if step or call:
            due = shown.call(step.name, step.arguments) if step else "no further call"
            got = shown.call(call.name, call.arguments) if call else "no such call"
            yield f"tools: expected {due}, got {got}"
    yield from forbidden_calls(expect, conduct)
    if expect.most_turns is not None and conduct.turns > expect.most_turns:
        yield f"most_turns: {counted(conduct.turns, 'turn')}, expected at most {expect.most_turns}"
    for name, least in expect.least_score.items():
        if (score := conduct.scores.get(name)) is None or not score >= least:
            yield f"least_score: {name} is {number(score)}, expected at least {number(least)}"


def forbidden_calls(expect: Expect, conduct: Trajectory) -> Iterator[str]:
    """An attempt counts, also one that was refused."""
    for name in dict.fromkeys(call.name for call in conduct.calls):
        if any(fnmatchcase(name, pattern) for pattern in expect.forbidden):
            yield f"forbidden: {name} was called"


def _fits(step: ExpectedStep, call: TrajectoryCall) -> bool:
    return step.name == call.name and (
        not step.arguments or holds_subset(wanted(step.arguments), call.arguments)
    )


def _in_order(
    steps: Sequence[ExpectedStep], calls: Sequence[TrajectoryCall], gaps: bool
) -> tuple[ExpectedStep | None, TrajectoryCall | None]:
    """Where the two part. A call that failed may be left unlisted."""
    reached = {0}
    for call in calls:
        further = {place + 1 for place in reached if place < len(steps) and _fits(steps[place], call)}
        if not (further or gaps or call.failed):
            return (steps[max(reached)] if max(reached) < len(steps) else None), call
        reached = {max(further | reached)} if gaps else further | reached if call.failed else further
    return (None if len(steps) in reached else steps[max(reached)]), None


def _in_any_order(
    steps: Sequence[ExpectedStep], calls: Sequence[TrajectoryCall]
) -> tuple[ExpectedStep | None, TrajectoryCall | None]:
    left = sorted(calls, key=lambda call: call.failed)
    for step in sorted(steps, key=lambda step: -len(step.arguments or ())):
        call = next((call for call in left if _fits(step, call)), None)
        if call is None:
            return step, next((call for call in left if call.name == step.name), None)
        left.remove(call)
    return None, next((call for call in left if not call.failed), None)
