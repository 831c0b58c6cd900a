"""Finds the changes of version at which an outcome moved.

Binary segmentation: of all the ways to split the runs at a change, take the one that explains the outcome
best, then look again inside each side. So a version that merely ran after a bad one is not blamed for it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import NamedTuple

from backtrail.metrics.results import Change
from backtrail.metrics.significance import Sample, g_test, p_value, t_test
from backtrail.metrics.versions import VersionedPart, VersionHistory, VersionTotals, is_successor
from backtrail.render.formatting import dollars, percent
from backtrail.trace.buckets import bucket_of, middle_of
from backtrail.trace.counters import Signal
from backtrail.trace.run_metrics import Cohort

MIN_RUNS = 10  # on each side
_MAX_DEPTH = 4
Arms = Mapping[VersionedPart | None, list[VersionTotals]]


class Measure(NamedTuple):
    name: str
    counted: str  # the tally key of the runs behind it
    risk: float  # of a false finding in steady traffic, however many changes are tested
    sample: Callable[[Mapping[str, int]], Sample]
    test: Callable[[Sample, Sample], float]
    matters: Callable[[Sample, Sample], bool]  # given the lower and the higher
    worded: Callable[[float], str]


def share_matters(low: Sample, high: Sample) -> bool:
    """With enough runs any difference is significant; it must also be worth a person's time."""
    return high.total >= 3 and high.mean - low.mean >= max(0.01, min(0.1, low.mean / 2))


def _share(name: str, key: Signal, risk: float) -> Measure:
    return Measure(
        name, key, risk, lambda sums: Sample(sums[Signal.RUNS], sums[key]), g_test, share_matters, percent
    )


MEASURES = (
    _share("forced stops", Signal.FORCED, 0.01),
    _share("wrong answers", Signal.WRONG, 0.003),
    _share("runs with a rejected call", Signal.WITH_REJECTION, 0.003),
    Measure(
        "the typical cost of a run",
        Signal.RUNS,
        0.002,
        lambda sums: Sample(
            sums[Signal.RUNS] - sums[Signal.COSTLESS], sums[Signal.COST_LOG], sums[Signal.COST_LOG_SQUARES]
        ),
        t_test,
        lambda low, high: high.mean - low.mean >= bucket_of(1.2),
        lambda bucket: dollars(middle_of(bucket)),
    ),
)


class Split(NamedTuple):
    part: VersionedPart
    earlier: list[str]  # versions, oldest first
    later: list[str]
    before: Sample
    after: Sample
    z: float

    @property
    def change(self) -> Change:
        return Change(*self.part, self.earlier[-1], self.later[0])

    @property
    def tool(self) -> VersionedPart | None:
        return self.part if self.part.subject == "tool" else None


class ChangePoint(NamedTuple):
    measure: Measure
    split: Split
    changes: tuple[Change, ...]  # several where they came together and cannot be told apart
    cohorts: set[Cohort]  # of the runs after it


def find_change_points(history: VersionHistory) -> Iterator[ChangePoint]:
    arms = history.arms()
    for measure in MEASURES:
        splits = list(_splits(arms, history, measure))
        yield from _segment(arms, splits, history, measure, _risks(splits, measure), _MAX_DEPTH)


def _risks(splits: list[Split], measure: Measure) -> dict[VersionedPart, float]:
    """Bonferroni's correction by part, so that daily releases of code do not blunt the test of a model."""
    tests: defaultdict[VersionedPart, set[tuple[Sample, Sample]]] = defaultdict(set)
    for split in splits:
        tests[split.part].add((split.before, split.after))
    distinct = len({frozenset(some) for some in tests.values()})  # parts that changed together are one
    return {part: measure.risk / distinct / len(some) for part, some in tests.items()}


def _segment(
    arms: Arms,
    splits: list[Split],
    history: VersionHistory,
    measure: Measure,
    risks: dict[VersionedPart, float],
    depth: int,
) -> Iterator[ChangePoint]:
    moved = [
        split for split in splits if p_value(split.z) < risks.get(split.part, 0) and _matters(split, measure)
    ]
    if not moved:
        return
    # Among many releases, one is bound to lie near the true change and may fit a little better by chance.
    best = max(moved, key=lambda split: split.z**2 / 2 + math.log(risks[split.part]))
    before, after = _cohorts(arms, best)
    rivals = [split for split in moved if split.part != best.part and split.z * best.z > 0]
    together = {
        split.part: split.change for split in rivals if _coincide(before, after, *_cohorts(arms, split))
    }
    yield ChangePoint(measure, best, (best.change, *together.values()), after)
    if depth:
        others = [version for version in history.order[best.part] if version not in best.later]
        for versions in (others, best.later):
            side = _side(arms, best, set(versions))
            yield from _segment(
                side, list(_splits(side, history, measure)), history, measure, risks, depth - 1
            )


def _splits(arms: Arms, history: VersionHistory, measure: Measure) -> Iterator[Split]:
    """Each version against those before it: with all that followed it, and alone, as if rolled back."""
    for part, order in history.order.items():
        samples: defaultdict[str, Sample] = defaultdict(Sample)
        for arm in arms.get(part if part.subject == "tool" else None, ()) if len(order) > 1 else ():
            if version := arm.versions.get(part):
                samples[version] = samples[version].plus(measure.sample(arm.outcomes))
        versions = [version for version in order if version in samples]
        before, rest = Sample(), reduce(Sample.plus, samples.values(), Sample())
        for place, version in enumerate(versions):
            if before.size >= MIN_RUNS and is_successor(versions[place - 1], version):
                for later, after in ((versions[place:], rest), ([version], samples[version])):
                    if after.size >= MIN_RUNS:
                        yield Split(part, versions[:place], later, before, after, measure.test(before, after))
            before, rest = before.plus(samples[version]), rest.plus(samples[version], -1)


def _matters(split: Split, measure: Measure) -> bool:
    return measure.matters(*sorted((split.before, split.after), key=lambda sample: sample.mean))


def _cohorts(arms: Arms, split: Split) -> tuple[set[Cohort], set[Cohort]]:
    before, after = (
        {arm.cohort for arm in arms[split.tool] if arm.versions.get(split.part) in versions}
        for versions in (set(split.earlier), set(split.later))
    )
    return before, after


def _coincide(
    before: set[Cohort], after: set[Cohort], its_before: set[Cohort], its_after: set[Cohort]
) -> bool:
    if before & after or its_before & its_after:
        return False
    return (its_before <= before and its_after <= after) or (before <= its_before and after <= its_after)


def _side(arms: Arms, split: Split, versions: set[str]) -> Arms:
    kept = {
        tool: [arm for arm in some if arm.versions.get(split.part) in versions] for tool, some in arms.items()
    }
    # Only a tool's own arms know its version, so from here on they stand for all runs.
    return {None: kept[split.tool], split.tool: kept[split.tool]} if split.tool else kept
