"""Defines the result of a replay. All of its text comes from masked spans."""

from typing import Literal

from msgspec import Struct

from backtrail.render.formatting import number
from backtrail.trace.records import Score

Result = Literal["same", "different", "diverged"]
Cause = Literal["model", "prompt", "code", "data", "argument"]
Scored = Literal["better", "worse", "same", "mixed"]


class StepScore(Struct):
    name: str
    now: Score
    was: Score | None

    def __str__(self) -> str:
        now, was = self.now, self.was
        text = f"{self.name} {number(now.value)}" + (f" of {number(now.of)}" if now.of is not None else "")
        if was is None or was == now:
            return text
        return f"{text} (was {number(was.value)}{'' if was.of == now.of else f' of {number(was.of)}'})"


class ReplayStep(Struct, kw_only=True):
    number: int | None  # as `show` gives it; None for what the run did outside its steps
    name: str
    turn: int | None = None  # the step's first turn
    result: Result | Literal["not reached"] = "same"
    differences: list[str] = []
    scores: list[StepScore] = []


class DivergenceReport(Struct):
    what: str
    call: str | None = None
    nearest: str | None = None  # among the recorded calls


class AttemptResult(Struct, kw_only=True):
    run: str  # the id under which it is stored
    name: str
    result: Result
    steps: list[ReplayStep]
    scored: Scored | None = None  # None where the two runs have no score in common
    divergence: DivergenceReport | None = None
    changed_data: list[str] = []
    refusals: list[str] = []
    notes: list[str] = []
    cost: float | None = None  # of the live calls


class Replay(AttemptResult, kw_only=True):
    """The result of all tries. Its own fields are those of the first try that differs the most."""

    original: str
    verdict: str
    causes: list[Cause]  # one, where the experiment singles it out
    next: str | None  # the experiment that would tell more
    tries: list[AttemptResult]
    total_cost: float | None
