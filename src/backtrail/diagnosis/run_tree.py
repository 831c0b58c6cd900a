"""Holds a run with its tree, and finds the good runs to compare it with and the runs that led up to it."""

import re
from collections.abc import Sequence
from datetime import date
from functools import cached_property
from typing import Any

from msgspec import structs

from backtrail.store.interface import Store, StoredRun
from backtrail.store.query import RunQuery
from backtrail.trace.paths import leaves
from backtrail.trace.records import Span, Summary, Value
from backtrail.trace.tree import build_tree

GOOD_RUNS = 30
_EARLIER_RUNS = 30
_SPAN_BUDGET = 1500  # for all good runs together, so that long ones cost no more time than short ones
_DAY = re.compile(r"\d{4}-\d\d-\d\d(?!\d)")


def fields_of(value: Value | None) -> dict[str, Any]:
    """Return a value's fields by path. Text has none."""
    return dict(leaves(data)) if value and (data := value.data) else {}


def day_in(value: Any) -> date | None:
    """Return the day of an ISO date or time."""
    found = _DAY.match(value) if type(value) is str and len(value) <= 35 else None
    try:
        return date.fromisoformat(found[0]) if found else None
    except ValueError:
        return None


class RunTree:
    def __init__(self, run: Summary, tree: Sequence[Span]) -> None:
        self.run, self.tree = run, tree
        self.tools = [span for span in tree if span.kind == "tool"]
        self._arguments: dict[str, dict[str, Any]] = {}

    def arguments(self, span: Span) -> dict[str, Any]:
        if span.id not in self._arguments:
            self._arguments[span.id] = fields_of(span.input)
        return self._arguments[span.id]

    @cached_property
    def own_days(self) -> dict[str, date]:
        """Return the day on which it ran and the day that it was asked about, each under its label."""
        asked = map(day_in, fields_of(self.tree[0].input).values()) if self.tree else ()
        days = {
            "the run": self.run.started_at and self.run.started_at.date(),
            "the run's input": next(filter(None, asked), None),
        }
        return {name: day for name, day in days.items() if day}

    def distances(self, value: Any) -> dict[str, int]:
        """Return the number of days from each of the run's own days to this date."""
        day = day_in(value)
        return {name: (day - own).days for name, own in self.own_days.items()} if day else {}


def good_runs(store: Store, run: StoredRun, trees: dict[str, RunTree] | None = None) -> list[RunTree]:
    """Return good runs of the same agent and environment: the last ones before it, then any just after.

    `trees` keeps what was read, for a caller that asks about several runs.
    """
    trees = {} if trees is None else trees
    summary = run.summary
    query = RunQuery(
        agent=summary.agent,
        env=summary.env or "",
        failed=False,
        stop="answered",
        with_detail=True,
        limit=GOOD_RUNS,
    )
    found = store.runs(structs.replace(query, before=run.cursor))
    if wanted := GOOD_RUNS - len(found):
        found += reversed(store.runs(structs.replace(query, after=run.cursor, limit=wanted)))
    good: list[RunTree] = []
    budget = _SPAN_BUDGET
    for other in (other.summary for other in found):
        size = 1 + other.steps + other.turns + other.tool_calls
        # One long run is still read for a run as long as itself.
        if size <= budget or (not good and size <= 4 * (summary.steps + summary.turns + summary.tool_calls)):
            if other.id not in trees:
                trees[other.id] = RunTree(other, build_tree(store.spans(other.id)))
            good.append(trees[other.id])
            budget -= size
    return [other for other in good if other.tree]


def earlier_runs(store: Store, run: StoredRun) -> list[RunTree]:
    """Return the latest runs of the same session before this one, oldest first."""
    if not run.summary.session or run.summary.replay_of:
        return []
    query = RunQuery(session=run.summary.session, before=run.cursor, with_detail=True, limit=_EARLIER_RUNS)
    found: list[RunTree] = []
    budget = _SPAN_BUDGET
    for other in (other.summary for other in store.runs(query)):
        if (size := 1 + other.steps + other.turns + other.tool_calls) <= budget:
            found.append(RunTree(other, build_tree(store.spans(other.id))))
            budget -= size
    return [other for other in reversed(found) if other.tree]


def most_alike(run: RunTree, others: Sequence[RunTree]) -> RunTree | None:
    """Return the first run that is most alike in trigger, input and the names of its steps and tools."""

    def names(recorded: RunTree) -> set[str]:
        return {span.name for span in recorded.tree if span.kind in ("step", "tool")}

    def likeness(other: RunTree) -> tuple[bool, bool, float]:
        its = names(other)
        same_input = other.run.question == run.run.question
        return other.run.trigger == run.run.trigger, same_input, len(own & its) / (len(own | its) or 1)

    own = names(run)
    return max(others, key=likeness, default=None)
