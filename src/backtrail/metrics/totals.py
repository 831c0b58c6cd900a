"""Sums of tallies, read back as counts and distributions."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

from backtrail.store.interface import Grain, Rollup
from backtrail.trace.buckets import middle_of

Group = TypeVar("Group")
Spread = Mapping[float, int]  # how often each value was met
_BUCKETED = ("cost", "step", "tool", "context")


def summed(tallies: Iterable[Mapping[str, int]]) -> dict[str, int]:
    rest = iter(tallies)
    total = dict(next(rest, {}))
    known = total.get
    for tally in rest:
        for name, count in tally.items():
            total[name] = known(name, 0) + count
    return total


def grouped(cells: Iterable[Rollup], by: Callable[[Rollup], Group]) -> dict[Group, list[Rollup]]:
    groups: defaultdict[Group, list[Rollup]] = defaultdict(list)
    for cell in cells:
        groups[by(cell)].append(cell)
    return groups


def period_end(start: datetime, grain: Grain) -> datetime:
    if grain == "month":
        return (start + timedelta(days=32)).replace(day=1)
    return start + (timedelta(days=1) if grain == "day" else timedelta(hours=1))


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def percentiles(spread: Spread) -> dict[str, Any]:
    """The fields of a `Distribution`."""
    if not spread:
        return {}
    values = sorted(spread)
    ranks = list(accumulate(spread[value] for value in values))
    found = {f"p{p}": values[bisect_left(ranks, -(-p * ranks[-1] // 100))] for p in (50, 90, 95)}
    return found | {"count": ranks[-1], "max": values[-1]}


class Totals:
    """The summed tallies of some runs: see `trace/tally.py` for the keys."""

    def __init__(self, tallies: Iterable[Mapping[str, int]]) -> None:
        self.tally = summed(tallies)

    def __getitem__(self, name: str) -> int:
        return self.tally.get(name, 0)

    @cached_property
    def _families(self) -> dict[str, dict[str, int]]:
        families: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for name, count in self.tally.items():
            if count:
                family, _, labels = name.partition("\t")
                families[family][labels] = count
        return families

    def counts(self, family: str) -> dict[str, int]:
        """By the rest of the key, the most frequent first."""
        return ranked(self._families[family])

    def spread(self, family: str) -> dict[float, int]:
        value: Callable[[int], float] = middle_of if family in _BUCKETED else int
        return {value(int(label)): count for label, count in self._families[family].items()}

    def spreads(self, family: str) -> dict[str, dict[float, int]]:
        """For a family whose keys hold a name and then a bucket."""
        spreads: defaultdict[str, dict[float, int]] = defaultdict(dict)
        for labels, count in self._families[family].items():
            name, _, bucket = labels.rpartition("\t")
            spreads[name][middle_of(int(bucket))] = count
        return spreads

    @property
    def argument_error_rate(self) -> float | None:
        rejected = self._families["rejected"].items()
        invalid = sum(count for labels, count in rejected if labels.startswith("invalid_arguments\t"))
        return share(invalid + self["triaged_arguments"], self["tool_calls"])


def ranked(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
