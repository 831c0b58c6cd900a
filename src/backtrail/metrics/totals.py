"""Sums the counters of runs, and reads the sums as counts and distributions."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

from backtrail.store.periods import add_counters
from backtrail.trace.buckets import middle_of
from backtrail.trace.counters import Signal

T = TypeVar("T")
Group = TypeVar("Group")
Spread = Mapping[float, int]  # how often each value was met


def any_of(keys: Iterable[str]) -> str:
    """Return the `counted` filter that lists the runs with any of these keys."""
    return "\n".join(keys)


WITH_ARGUMENT_ERROR = any_of(
    [Signal.WITH_REJECTION_KIND.key("invalid_arguments"), Signal.TRIAGED_ARGUMENTS.key()]
)


def summed(counters: Iterable[Mapping[str, int]]) -> dict[str, int]:
    rest = iter(counters)
    total = dict(next(rest, {}))
    for some in rest:
        add_counters(total, some)
    return total


def grouped(items: Iterable[T], by: Callable[[T], Group]) -> dict[Group, list[T]]:
    groups: defaultdict[Group, list[T]] = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return groups


def share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def percentiles(spread: Spread) -> dict[str, Any]:
    """Return the fields of a `Distribution`."""
    if not spread:
        return {}
    values = sorted(spread)
    ranks = list(accumulate(spread[value] for value in values))
    found = {f"p{p}": values[bisect_left(ranks, -(-p * ranks[-1] // 100))] for p in (50, 90, 95)}
    return found | {"count": ranks[-1], "max": values[-1]}


class Totals:
    """Holds the summed counters of some runs. They are read by `Signal`, so a mistyped name is an error."""

    def __init__(self, counters: Iterable[Mapping[str, int]]) -> None:
        self.by_key = summed(counters)

    def __getitem__(self, signal: Signal) -> int:
        return self.count(signal)

    def count(self, signal: Signal, *labels: object) -> int:
        return self.by_key.get(signal.key(*labels), 0)

    @cached_property
    def _by_signal(self) -> dict[str, dict[str, int]]:
        signals: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for key, count in self.by_key.items():
            if count:
                name, _, labels = key.partition("\t")
                signals[name][labels] = count
        return signals

    def counts(self, signal: Signal) -> dict[str, int]:
        """Return a signal's counts by their labels, the most frequent first."""
        return ranked(self._by_signal[signal.value])

    def spread(self, signal: Signal) -> dict[float, int]:
        """Return the distribution of a signal whose label is a number or a bucket."""
        value: Callable[[int], float] = middle_of if signal.labels == ("bucket",) else int
        return {value(int(label)): count for label, count in self._by_signal[signal.value].items()}

    def spreads(self, signal: Signal) -> dict[str, dict[float, int]]:
        """Return a distribution for each name, of a signal whose labels are a name and a bucket."""
        spreads: defaultdict[str, dict[float, int]] = defaultdict(dict)
        for labels, count in self._by_signal[signal.value].items():
            name, _, bucket = labels.rpartition("\t")
            spreads[name][middle_of(int(bucket))] = count
        return spreads

    @property
    def argument_error_rate(self) -> float | None:
        rejected = self._by_signal[Signal.REJECTED].items()
        invalid = sum(count for labels, count in rejected if labels.startswith("invalid_arguments\t"))
        return share(invalid + self[Signal.TRIAGED_ARGUMENTS], self[Signal.TOOL_CALLS])


def ranked(counts: Mapping[str, int]) -> dict[str, int]:
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))
