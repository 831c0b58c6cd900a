"""The result of a bisection. It holds names, versions and counts, and none of a run's values."""

from typing import Literal

from msgspec import Struct

ChangedPart = Literal["code", "prompt", "model", "data"]


class ExperimentResult(Struct, kw_only=True):
    change: ChangedPart
    what: str
    passed: bool | None = None  # None if the experiment did not take place
    tries: int = 0  # those that could be checked
    right: int = 0
    note: str | None = None  # also why it did not take place
    unanswered: str | None = None  # the call that had no recorded reply, if that is why


class Bisection(Struct, kw_only=True):
    run: str
    good_run: str
    cause: ChangedPart | None
    verdict: str
    experiments: list[ExperimentResult]
    notes: list[str]
    cost: float | None  # of the agent's live model calls
