"""Rules about what a tool was called with."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from backtrail.analysis.recorded import Recorded, day_in
from backtrail.analysis.rules.case import Case, Evidence, is_write
from backtrail.analysis.rules.changes import brought_by
from backtrail.analysis.wording import clipped, counted, number, quoted
from backtrail.trace.paths import last_key, unindexed
from backtrail.trace.records import Source, Span

_FEW_RUNS = 3
_MANY_RUNS = 8
_USUAL = 0.8  # of the good runs, some of which may be wrong and unreported
_MOST_CALLS = 300
# How surely each doubt marks the cause: in a read, and in a write.
_DOUBTS = {
    "unsourced": (0.75, 0.8),
    "miscalculated": (0.7, 0.8),
    "other_record": (0.5, 0.8),
    "passed_over": (0.62, 0.75),
    "inferred": (0.25, 0.2),
    "not_discussed": (0.0, 0.55),
    "unexamined": (0.0, 0.55),
}


class Sample(NamedTuple):
    run: Recorded
    span: Span
    value: Any


class Oddity(NamedTuple):
    weight: float
    now: str
    before: str
    agreeing: Sequence[Sample]


def unusual_argument(case: Case) -> Iterator[Evidence]:
    """A date at another distance from the run's day, another constant, another type, another magnitude."""
    habits: dict[str, dict[str, list[Sample]]] = {}
    for span in case.tools[:_MOST_CALLS]:
        if span.name not in habits:
            habits[span.name] = _habits(case, span.name)
        given = {source.argument for source in span.sources or () if source.origin in ("user", "tool")}
        for path, value in case.arguments(span).items():
            own, samples = Sample(case, span, value), habits[span.name].get(unindexed(path), [])
            # Runs of this same code may share its fault unreported, so the older code has a say of its own.
            older = [sample for sample in samples if sample.run.run.version != case.run.version]
            oddity = _oddity(own, samples) or (_oddity(own, older) if case.run.failed else None)
            if oddity:
                yield _unusual(case, span, path, oddity, was_given=path in given)


def _habits(case: Case, tool: str) -> dict[str, list[Sample]]:
    samples: defaultdict[str, list[Sample]] = defaultdict(list)
    for run, span in case.good_calls.get(tool, ())[:_MOST_CALLS]:
        for path, value in run.arguments(span).items():
            samples[unindexed(path)].append(Sample(run, span, value))
    return samples


def _runs(samples: Sequence[Sample]) -> int:
    return len({sample.run for sample in samples})


def _unusual(case: Case, span: Span, path: str, oddity: Oddity, was_given: bool) -> Evidence:
    runs = _runs(oddity.agreeing)
    among = f"the last {runs}" if runs == len(case.good) else f"{runs} of the last {len(case.good)}"
    reason = f"{path} is {oddity.now}; in {among} good runs it was {oddity.before}"
    if change := brought_by(case, span, oddity.agreeing[0].run):
        reason += f"; that came with {change}"
    weight = oddity.weight * (1 if runs >= _MANY_RUNS else 0.65) * (0.3 if was_given and not change else 1)
    return Evidence(span, "unusual_argument", weight, reason, "tool_argument", path)


def _oddity(own: Sample, samples: Sequence[Sample]) -> Oddity | None:
    if _runs(samples) < _FEW_RUNS:
        return None
    if day_in(own.value) and own.run.own_days:
        return _odd_date(own, samples)
    return _odd_type(own, samples) or _odd_constant(own, samples) or _odd_magnitude(own, samples)


def _habit(
    own: Hashable, seen: Sequence[Hashable], samples: Sequence[Sample]
) -> tuple[Any, list[Sample]] | None:
    """What nearly all good runs had, where this one has something else."""
    if seen.count(own) > (1 - _USUAL) * len(seen):
        return None
    usual, times = Counter(seen).most_common(1)[0]
    agreeing = [sample for sample, trait in zip(samples, seen, strict=True) if trait == usual]
    return (usual, agreeing) if times >= _USUAL * len(seen) else None


def _odd_date(own: Sample, samples: Sequence[Sample]) -> Oddity | None:
    """It is as usual if it keeps its distance from either of the run's own days, or never moves at all."""
    if 2 * sum(sample.value == own.value for sample in samples) > len(samples):
        return None
    distances = [sample.run.distances(sample.value) for sample in samples]
    oddities = []
    for day, distance in own.run.distances(own.value).items():
        seen = [known.get(day) for known in distances]
        if seen.count(distance) > (1 - _USUAL) * len(seen):
            return None
        if (habit := _habit(distance, seen, samples)) and (usual := habit[0]) is not None:
            before = str(abs(usual)) if usual * distance > 0 else _apart(usual, day)
            oddities.append(Oddity(0.9, _apart(distance, day), before, habit[1]))
    return oddities[0] if oddities else None


def _apart(days: int, day: str) -> str:
    return (
        f"{counted(abs(days), 'day')} {'after' if days > 0 else 'before'} {day}"
        if days
        else f"the day of {day}"
    )


def _type_of(value: Any) -> str:
    if value in (None, "", [], {}):
        return "empty"
    return {str: "a date" if day_in(value) else "text", bool: "true or false"}.get(type(value), "a number")


def _odd_type(own: Sample, samples: Sequence[Sample]) -> Oddity | None:
    kind, seen = _type_of(own.value), [_type_of(sample.value) for sample in samples]
    # A long list is cut to text in a preview.
    habit = None if kind in seen or str(own.value).endswith("…") else _habit(kind, seen, samples)
    return habit and Oddity(0.7, f"{kind} ({clipped(quoted(own.value))})", *habit)


def _odd_constant(own: Sample, samples: Sequence[Sample]) -> Oddity | None:
    value, seen = quoted(own.value), [quoted(sample.value) for sample in samples]
    habit = _habit(value, seen, samples) if len(set(seen) - {value}) == 1 else None
    if habit is None:
        return None
    # A model picks a value to suit each request, whereas code that changes one has changed.
    by_model = own.span.turn is not None and own.span.call_id is not None
    weight = 0.15 if value in seen else 0.25 if by_model and _runs(samples) < 2 * _MANY_RUNS else 0.75
    return Oddity(weight, clipped(value), clipped(habit[0]), habit[1])


def _odd_magnitude(own: Sample, samples: Sequence[Sample]) -> Oddity | None:
    numbers = [sample.value for sample in samples if type(sample.value) in (int, float)]
    if type(own.value) not in (int, float) or len(numbers) < max(len(samples), _MANY_RUNS):
        return None
    low, high = min(numbers), max(numbers)
    if own.value > 10 * high > 0 or 10 * own.value < low > 0 or own.value < 0 <= low:
        return Oddity(0.7, quoted(own.value), f"between {number(low)} and {number(high)}", samples)
    return None


def doubtful_argument(case: Case) -> Iterator[Evidence]:
    """A value with no source, or with the wrong one; and a write made on a value that was made up earlier."""
    made_up: set[str] = set()
    for span in case.tree:
        for source in span.sources or ():
            if span.kind == "tool" and source.doubt in _DOUBTS:
                if weight := _doubt_weight(span, source, case):
                    rule = "no_source" if source.doubt == "unsourced" else "wrong_source"
                    yield Evidence(
                        span, rule, weight, _doubt_reason(source), "tool_argument", source.argument
                    )
            elif (
                span.kind == "tool"
                and source.origin == "nowhere"
                and source.value in made_up
                and is_write(span)
            ):
                reason = (
                    f"it wrote with {source.argument} {source.value}, which the agent had made up earlier"
                )
                yield Evidence(span, "no_source", 0.3, reason, "tool_argument", source.argument)
            if source.doubt == "unsourced":
                made_up.add(source.value)


def _doubt_weight(span: Span, source: Source, case: Case) -> float:
    weight = _DOUBTS[source.doubt or ""][is_write(span)]
    if source.doubt != "unsourced":
        return weight
    whole = case.arguments(span).get(source.argument or "", source.value)
    if type(whole) is str and whole != source.value:  # a figure within prose, such as a note to itself
        return weight * (0.6 if is_write(span) else 0.2)
    if type(whole) in (int, float):
        return weight * 0.6  # it may be calculated in a way that was not tried
    return weight * (0.7 if day_in(source.value) and not source.detail else 1)


def _doubt_reason(source: Source) -> str:
    stated = f"{source.argument} is {source.value or 'a value'}"
    if source.doubt == "inferred":
        return f"{stated}, which nobody gave: the agent worked it out from the user's words"
    if source.doubt != "unsourced":
        return f"{stated}, but {source.detail or 'what came before it points to another'}"
    reason = f"{stated}, which neither the user, the prompt nor any tool had given"
    return f"{reason}; it is {source.detail}" if source.detail else reason


def same_value_twice(case: Case) -> Iterator[Evidence]:
    """`item` and `new_item`, or `from_account` and `to_account`, are the same: the write changes nothing."""
    for span in case.writes[:_MOST_CALLS]:
        holders: dict[str, str] = {}
        for path, value in case.arguments(span).items():
            if type(value) is not str or len(value) < 4 or day_in(value):
                continue
            other = holders.setdefault(value, path)
            names = {last_key(other), last_key(path)}
            if len(names) == 2 and any(name.startswith(("new", "old", "to_", "from_")) for name in names):
                reason = f"{other} and {path} are both {clipped(value)}"
                yield Evidence(span, "same_value_twice", 0.55, reason, "tool_argument", path)
