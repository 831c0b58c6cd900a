"""What a replay found. All its words come from masked spans."""

from typing import Literal

from msgspec import Struct

from backtrail.trace.records import Score

Result = Literal["same", "different", "diverged"]
Cause = Literal["model", "prompt", "code", "data"]


class StepMark(Struct):
    name: str
    now: Score
    was: Score | None


class ReplayStep(Struct, kw_only=True):
    number: int | None  # as `show` gives it; None for what the run did outside its steps
    name: str
    turn: int | None = None  # the first in it
    result: Result | Literal["not reached"] = "same"
    differences: list[str] = []
    scores: list[StepMark] = []


class Diverging(Struct):
    what: str
    call: str | None = None
    nearest: str | None = None  # among the recorded calls


class AttemptResult(Struct, kw_only=True):
    run: str  # the id under which it is stored
    name: str
    result: Result
    steps: list[ReplayStep]
    divergence: Diverging | None = None
    changed_data: list[str] = []
    refusals: list[str] = []
    notes: list[str] = []
    cost: float | None = None  # of the live calls


class Replay(AttemptResult, kw_only=True):
    """Of several tries it shows the first of those that went furthest from the recording."""

    original: str
    verdict: str
    causes: list[Cause]  # one, where the experiment singles it out
    next: str | None  # the experiment that would tell more
    tries: list[AttemptResult]
    total_cost: float | None
