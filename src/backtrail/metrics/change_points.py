"""Finds the changes of version at which an outcome moved.

Binary segmentation: of all the ways to split the runs at a change, take the one that explains the outcome
best, then look again inside each side. So a version that merely ran after a bad one is not blamed for it.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from backtrail.metrics.results import Change
from backtrail.metrics.significance import Sample, g_test, p_value, t_test
from backtrail.metrics.versions import CohortRuns, Deployment, VersionedPart, VersionHistory, outcome_sum
from backtrail.render.formatting import dollars, percent, score_text
from backtrail.trace.buckets import bucket_of, middle_of
from backtrail.trace.counters import SCORE_SIGNALS, SCORE_UNITS, SQUARES_SPLIT, Signal

MIN_RUNS = 10  # on each side
_MAX_DEPTH = 4
_SCORES_RISK, _LEAST_SCORE_CHANGE = 0.003, 0.02  # for all scores together; of the mean
_RIVALS_TRIED = 20
Groups = Mapping[VersionedPart | None, list[CohortRuns]]
SumOf = Callable[[str], int]  # gives the sum of a counter


class Measure(NamedTuple):
    """An outcome that is compared between versions."""

    name: str
    key: str  # of the counter of the runs behind it
    risk: float  # of a false finding in steady traffic, however many changes are tested
    sample: Callable[[SumOf], Sample]
    test: Callable[[Sample, Sample], float]
    matters: Callable[[Sample, Sample], bool]  # given the lower and the higher
    worded: Callable[[float], str]
    verbs: tuple[str, str] = ("fell", "rose")  # for a change for the better, and for the worse

    def total(self, groups: Sequence[CohortRuns]) -> Sample:
        return self.sample(partial(outcome_sum, groups))


def share_matters(low: Sample, high: Sample) -> bool:
    """Return whether a difference is worth a person's time. With enough runs, any is significant."""
    return high.total >= 3 and high.mean - low.mean >= max(0.01, min(0.1, low.mean / 2))


def _share(name: str, key: Signal, risk: float) -> Measure:
    return Measure(
        name,
        key.key(),
        risk,
        lambda sum_of: Sample(sum_of(Signal.RUNS), sum_of(key)),
        g_test,
        share_matters,
        percent,
    )


MEASURES = (
    _share("forced stops", Signal.FORCED, 0.01),
    _share("wrong answers", Signal.WRONG, 0.003),
    _share("runs with a rejected call", Signal.WITH_REJECTION, 0.003),
    Measure(
        "the typical cost of a run",
        Signal.RUNS.key(),
        0.002,
        lambda sum_of: Sample(
            sum_of(Signal.RUNS) - sum_of(Signal.COSTLESS),
            sum_of(Signal.COST_LOG),
            sum_of(Signal.COST_LOG_SQUARES),
        ),
        t_test,
        lambda low, high: high.mean - low.mean >= bucket_of(1.2),
        lambda bucket: dollars(middle_of(bucket)),
    ),
)


def _score_measure(name: str, risk: float) -> Measure:
    """Return the measure of a score. It is negated, since in every measure a rise is for the worse."""
    keys = [signal.key(name) for signal in SCORE_SIGNALS]

    def sample(sum_of: SumOf) -> Sample:
        runs, total, squares, high = map(sum_of, keys)
        return Sample(runs, -total, squares + high * SQUARES_SPLIT)

    def worded(mean: float) -> str:
        return score_text(-mean / SCORE_UNITS)

    return Measure(
        f"the score {name}", keys[0], risk, sample, _score_test, _score_matters, worded, ("rose", "fell")
    )


def _as_failures(*samples: Sample) -> list[Sample] | None:
    """Return negated scores as counts of zeros, if all are 0 or 1. A t-test overrates a few rare zeros."""
    if all(each.squares == -each.total * SCORE_UNITS and each.total % SCORE_UNITS == 0 for each in samples):
        return [Sample(each.size, each.size + each.total // SCORE_UNITS) for each in samples]
    return None


def _score_test(first: Sample, second: Sample) -> float:
    return g_test(*failures) if (failures := _as_failures(first, second)) else t_test(first, second)


def _score_matters(low: Sample, high: Sample) -> bool:
    if failures := _as_failures(low, high):
        return share_matters(*failures)
    return high.mean - low.mean >= _LEAST_SCORE_CHANGE * max(abs(low.mean), abs(high.mean))


class Split(NamedTuple):
    """Two sets of runs, before and after a deployment, and how far an outcome differs between them."""

    deployment: Deployment
    change: Change
    first: int  # the index of the earliest deployment among the runs before
    alone: bool  # the runs after are this deployment's, without those that followed it
    canary: bool  # the runs before are those of the previous deployment, while both were in use
    before: Sample
    after: Sample
    z: float

    @property
    def part(self) -> VersionedPart:
        return self.deployment.part

    @property
    def tool(self) -> VersionedPart | None:
        return _tool(self.part)

    def is_before(self, group: CohortRuns) -> bool:
        own, new = group.deployments.get(self.part), self.deployment
        if self.canary:
            return own is new.previous and new.start <= group.start < new.end
        return own is not None and self.first <= own.index < new.index

    def is_after(self, group: CohortRuns) -> bool:
        own, new = group.deployments.get(self.part), self.deployment
        return own is new or (own is not None and not self.alone and own.index > new.index)


class ChangePoint(NamedTuple):
    measure: Measure
    split: Split
    changes: tuple[Change, ...]  # several where they came together and cannot be told apart
    after: list[CohortRuns]


def find_change_points(history: VersionHistory) -> Iterator[ChangePoint]:
    scores = sorted(
        key.partition("\t")[2] for key in history.score_keys if key.startswith(Signal.SCORED.key(""))
    )
    for measure in (*MEASURES, *(_score_measure(name, _SCORES_RISK / len(scores)) for name in scores)):
        splits = _splits(history.groups, history, measure)
        found = list(_segment(history.groups, splits, history, measure, _risks(splits, measure), _MAX_DEPTH))
        yield from (point for point in found if not any(_undoes(each.split, point.split) for each in found))


def _undoes(later: Split, gain: Split) -> bool:
    """Return whether a later change took back at least half of an improvement."""
    follows = (later.deployment.start, later.deployment.index) > (
        gain.deployment.start,
        gain.deployment.index,
    )
    return gain.z < 0 < later.z and follows and 2 * later.after.mean >= gain.before.mean + gain.after.mean


def _risks(splits: list[Split], measure: Measure) -> dict[VersionedPart, float]:
    """Apply Bonferroni's correction by part, so that daily code releases do not blunt the test of a model."""
    tests: defaultdict[VersionedPart, set[tuple[Sample, Sample]]] = defaultdict(set)
    for split in splits:
        tests[split.part].add((split.before, split.after))
    distinct = len({frozenset(some) for some in tests.values()})  # parts that changed together are one
    return {part: measure.risk / distinct / len(some) for part, some in tests.items()}


def _segment(
    groups: Groups,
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
    rivals = (split for split in moved if split.part != best.part and split.z * best.z > 0)
    together = {
        split.part: split.change
        for split in reversed(heapq.nlargest(_RIVALS_TRIED, rivals, key=lambda split: abs(split.z)))
        if _coincide(groups, best, split)
    }
    after = list(filter(best.is_after, groups[best.tool]))
    yield ChangePoint(measure, best, (best.change, *together.values()), after)
    for side in _sides(groups, best) if depth else ():
        yield from _segment(side, _splits(side, history, measure), history, measure, risks, depth - 1)


def _splits(groups: Groups, history: VersionHistory, measure: Measure) -> list[Split]:
    return [
        split
        for part in history.deployments
        for split in _splits_of_part(part, groups.get(_tool(part), []), measure)
    ]


def _splits_of_part(part: VersionedPart, groups: Sequence[CohortRuns], measure: Measure) -> Iterator[Split]:
    """Compare each deployment with those before it: with all that followed, and alone, as if rolled back."""
    own: defaultdict[Deployment, list[CohortRuns]] = defaultdict(list)
    for group in groups:
        if deployment := group.deployments.get(part):
            own[deployment].append(group)
    deployments = sorted(own, key=attrgetter("index"))
    samples = [measure.total(own[deployment]) for deployment in deployments]
    sums = list(accumulate(samples, Sample.plus, initial=Sample()))
    for place, deployment in enumerate(deployments):
        # A version that hardly ran must not take the blame for the next one.
        is_brief = samples[place].size < MIN_RUNS <= sum(each.size for each in samples[place + 1 : place + 2])
        if is_brief or not (change := deployment.change):
            continue
        # A return is compared with what ran since that version's last deployment, not with itself.
        first = deployment.earlier.index + 1 if deployment.earlier else 0
        before = sums[place].plus(sums[bisect_left(deployments, first, key=attrgetter("index"))], -1)
        afters = {False: sums[-1].plus(sums[place], -1), True: samples[place]}
        beside = _beside(deployment, own, samples[place].size)
        if beside:
            before, afters = measure.total(beside), {True: samples[place]}
        for alone, after in afters.items():
            if min(before.size, after.size) >= MIN_RUNS:
                z = measure.test(before, after)
                yield Split(deployment, change, first, alone, bool(beside), before, after, z)


def _beside(new: Deployment, groups: Mapping[Deployment, list[CohortRuns]], size: int) -> list[CohortRuns]:
    """Return the previous version's runs during a canary, or nothing if `new` simply replaced that version.

    Comparing runs of the same hours keeps an outage that hit both from being blamed on the canary.
    """
    old, start = groups.get(new.previous, []) if new.previous else [], attrgetter("start")
    first, second = bisect_left(old, new.start, key=start), bisect_right(old, new.start, key=start)
    end = bisect_left(old, new.end, key=start)
    after_handover = outcome_sum(old[second:end], Signal.RUNS)
    return old[first:end] if after_handover >= max(MIN_RUNS, size / 2) else []


def _tool(part: VersionedPart) -> VersionedPart | None:
    return part if part.subject == "tool" else None


def _matters(split: Split, measure: Measure) -> bool:
    return measure.matters(*sorted((split.before, split.after), key=lambda sample: sample.mean))


def _coincide(groups: Groups, one: Split, other: Split) -> bool:
    """Return whether two changes divide the runs in the same way, as far as both apply to them."""
    before, after, its_before, its_after = (
        {(group.start, group.cohort) for group in groups[split.tool] if is_on_side(group)}
        for split in (one, other)
        for is_on_side in (split.is_before, split.is_after)
    )
    if before & after or its_before & its_after:
        return False
    return (its_before <= before and its_after <= after) or (before <= its_before and after <= its_after)


def _sides(groups: Groups, split: Split) -> Iterator[Groups]:
    """Yield the runs from a change on, and the others. A canary's side holds only itself."""
    index = split.deployment.index
    for wanted in (False, True):
        kept = {
            tool: [
                group
                for group in some
                if (own := group.deployments.get(split.part))
                and (own.index == index if split.canary else own.index >= index) == wanted
            ]
            for tool, some in groups.items()
        }
        # Only a tool's own groups know its version, so from here on they stand for all runs.
        yield {None: kept[split.tool], split.tool: kept[split.tool]} if split.tool else kept
