"""Which versions one agent ran, in which order, and how the runs of each ended."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from backtrail.metrics.results import Change, Subject
from backtrail.metrics.totals import Totals
from backtrail.store.interface import Rollup
from backtrail.trace.counters import EPOCH, MILLISECOND, OUTCOMES, Signal
from backtrail.trace.run_metrics import Cohort

_BOTH = " + "


class VersionedPart(NamedTuple):
    """Something that has versions."""

    subject: Subject
    name: str | None = None


class VersionTotals(NamedTuple):
    """The runs of a cohort, or those among them that called one version of one tool."""

    cohort: Cohort
    versions: dict[VersionedPart, str]
    outcomes: Counter[str]


def versions_of(
    version: str | None, models: Sequence[str], prompts: Sequence[str]
) -> dict[VersionedPart, str]:
    found = {VersionedPart("code"): [version] if version else [], VersionedPart("model"): list(models)}
    for prompt in prompts:
        name, _, prompt_version = prompt.rpartition("@")
        if name:
            found.setdefault(VersionedPart("prompt", name), []).append(prompt_version)
    return {part: _BOTH.join(sorted(versions)) for part, versions in found.items() if versions}


def is_successor(before: str, after: str) -> bool:
    """A run that calls a second model beside the first took another path; nothing was replaced."""
    old, new = set(before.split(_BOTH)), set(after.split(_BOTH))
    return not (old <= new or new <= old)


class VersionHistory:
    """Of the cells of one agent in one environment, oldest first."""

    def __init__(self, cells: Sequence[Rollup], totals: Totals) -> None:
        self._arms: dict[tuple[Cohort, VersionedPart | None, str], VersionTotals] = {}
        # The first period of each version, then the sum and number of its runs' start times there.
        self._debuts: defaultdict[VersionedPart, dict[str, tuple[datetime, int, int]]] = defaultdict(dict)
        of_tools = {Signal.WITH_TOOL.key(*labels.split("\t")) for labels in totals.counts(Signal.WITH_TOOL)}
        for cell in cells:
            for tool, version, outcomes in _outcomes(cell.tally, of_tools):
                self._add(cell, tool, version, outcomes)
        self.order = {part: sorted(seen, key=lambda v: _age(*seen[v])) for part, seen in self._debuts.items()}

    def _add(
        self, cell: Rollup, tool: VersionedPart | None, version: str, outcomes: Mapping[str, int]
    ) -> None:
        cohort = cell.cohort
        if not (arm := self._arms.get((cohort, tool, version))):
            versions = versions_of(cohort.version, cohort.models, cohort.prompts)
            arm = VersionTotals(cohort, versions | ({tool: version} if tool else {}), Counter())
            self._arms[cohort, tool, version] = arm
        arm.outcomes.update(outcomes)
        dated = outcomes.get(Signal.RUNS, 0) - outcomes.get(Signal.UNDATED, 0)
        for part, label in [(tool, version)] if tool else arm.versions.items():
            start, times, runs = self._debuts[part].get(label, (cell.start, 0, 0))
            if start == cell.start:
                self._debuts[part][label] = (start, times + outcomes.get(Signal.STARTED, 0), runs + dated)

    def arms(self) -> dict[VersionedPart | None, list[VersionTotals]]:
        """By the tool that divides them further, if that ever changed. Under None, each run is once."""
        arms: defaultdict[VersionedPart | None, list[VersionTotals]] = defaultdict(list)
        for (_, tool, _), arm in self._arms.items():
            if tool is None or len(self.order[tool]) > 1:
                arms[tool].append(arm)
        return arms

    def changes(self) -> Iterator[tuple[datetime, Change]]:
        for part, versions in self.order.items():
            for before, after in pairwise(versions):
                if is_successor(before, after):
                    yield self._debuts[part][after][0], Change(*part, before, after)


def _age(period: datetime, times: int, runs: int) -> tuple[datetime, float]:
    return period, times / runs if runs else (period - EPOCH) / MILLISECOND


def _outcomes(
    tally: Mapping[str, int], of_tools: set[str]
) -> Iterator[tuple[VersionedPart | None, str, Mapping[str, int]]]:
    yield None, "", {name: tally[name] for name in OUTCOMES if name in tally}
    tools: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for name in sorted(tally.keys() & of_tools):
        _, tool, version, outcome = name.split("\t")
        tools[tool, version][outcome] = tally[name]
    for (tool, version), outcomes in tools.items():
        if outcomes.get(Signal.RUNS):
            yield VersionedPart("tool", tool), version, outcomes
