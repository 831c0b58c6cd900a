"""Describes how two paired spans differ."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from backtrail.diagnosis.run_tree import RunTree
from backtrail.render.formatting import clipped, days_apart, number, quoted, seconds
from backtrail.trace.records import Score, Span, Value

Aspect = Literal[
    "missing", "added", "argument", "reply", "answer", "status", "score", "version", "tokens", "time", "stop"
]
Sameness = Literal["same", "different", "not comparable"]
_PROSE_WORDS = 6
_NEAR_DAYS = 7


class Weight(IntEnum):
    """How much a difference matters. The one shown first is the earliest of the lowest weight."""

    BEHAVIOUR = 0
    EXPECTED = 1  # data of another day or question; the same figures in other words
    SETTING = 2  # what the run was given, and what it ran on
    NOISE = 3  # never leads


class SpanDifference(NamedTuple):
    weight: Weight
    aspect: Aspect
    what: str
    left: str | None = None
    right: str | None = None
    field: str | None = None


def sameness(left: Span, right: Span, old: Value | None, new: Value | None) -> Sameness | None:
    if not (old and new):
        return None if old is new else "different"
    if not (old.hash and new.hash) or left.hash_key != right.hash_key:
        return "not comparable"
    return "same" if old.hash == new.hash else "different"


class Differ:
    def __init__(self, left: RunTree, right: RunTree) -> None:
        self.left, self.right = left, right
        same_case = left.own_days == right.own_days and left.run.question == right.run.question
        self.scheduled = left.run.trigger == right.run.trigger == "schedule"
        self.data_weight = Weight.BEHAVIOUR if same_case else Weight.EXPECTED

    def on_entry(self, left: Span, right: Span) -> Iterator[SpanDifference]:
        """Yield the differences in what the spans were given: arguments, versions, model and prompt."""
        if left.kind == "tool":
            yield from self._arguments(left, right, Weight.BEHAVIOUR)
        elif left.kind == "run":
            yield from self._arguments(left, right, Weight.SETTING)
            yield from _changed(
                Weight.SETTING, "version", "code", self.left.run.version, self.right.run.version
            )
        yield from _changed(Weight.SETTING, "version", "version", left.version, right.version)
        yield from _changed(Weight.SETTING, "version", "model", _model(left), _model(right))
        yield from _changed(Weight.SETTING, "version", "prompt", _prompt(left), _prompt(right))

    def on_exit(self, left: Span, right: Span) -> Iterator[SpanDifference]:
        """Yield the differences in how the spans ended: status, output, scores and effort."""
        if left.kind == "run":
            yield from _changed(Weight.BEHAVIOUR, "stop", "stop", self.left.run.stop, self.right.run.stop)
        else:
            yield from _changed(Weight.BEHAVIOUR, "status", "status", _status(left), _status(right))
        if left.status == right.status == "ok":
            yield from self._answer(left, right) if left.kind == "model" else self._output(left, right)
        old, new = left.scores or {}, right.scores or {}
        for name in old | new:
            yield from _changed(self.data_weight, "score", name, _score(old.get(name)), _score(new.get(name)))
        yield from _effort(left, right)

    def _arguments(self, left: Span, right: Span, weight: Weight) -> Iterator[SpanDifference]:
        given = sameness(left, right, left.input, right.input)
        if given == "same" and not self.scheduled:
            return
        old, new = self.left.arguments(left), self.right.arguments(right)
        paths = [path for path in old | new if _shown(old, path) != _shown(new, path)]
        moved = self._moved_with_the_day(left, right)
        if moved or self.scheduled:
            paths += [path for path in new if path not in paths and self._stood_still(new[path])]
        for path in paths:
            was, now = _shown(old, path), _shown(new, path)
            if path in moved:
                what = f"{path} is {now} (was {was}), as far from the run's own day as before"
                yield SpanDifference(Weight.NOISE, "argument", what, was, now, path)
            elif given == "not comparable" and "<" in was and "<" in now:
                yield SpanDifference(
                    Weight.NOISE, "argument", f"{path} is not comparable: other keys", was, now, path
                )
            else:
                what = f"{path} is {_dated(new, path, self.right)} (was {_dated(old, path, self.left)})"
                yield SpanDifference(weight, "argument", what, was, now, path)
        if not paths and given == "different":
            yield _value_difference(weight, "argument", "the input", left.input, right.input)

    def _moved_with_the_day(self, left: Span, right: Span) -> set[str]:
        """Return the date arguments that changed only because the run's own day did."""
        old, new = self.left.arguments(left), self.right.arguments(right)
        return {
            path
            for path in old.keys() & new.keys()
            if self._keeps_distance(old[path], new[path]) and old[path][:10] != new[path][:10]
        }

    def _keeps_distance(self, old: Any, new: Any) -> bool:
        return bool(self.left.distances(old).items() & self.right.distances(new).items())

    def _stood_still(self, value: Any) -> bool:
        """Return whether a date near the run's own day stayed the same when that day changed."""
        is_near = any(abs(days) <= _NEAR_DAYS for days in self.right.distances(value).values())
        return is_near and not self._keeps_distance(value, value)

    def _output(self, left: Span, right: Span) -> Iterator[SpanDifference]:
        returned = sameness(left, right, left.output, right.output)
        if returned == "not comparable" and left.kind == "tool":
            yield SpanDifference(
                Weight.NOISE, "reply", "the replies are not comparable: no hashes under one key"
            )
        elif returned == "different" and left.kind == "tool":
            weight = Weight.NOISE if self._moved_with_the_day(left, right) else self.data_weight
            yield _value_difference(weight, "reply", "the reply", left.output, right.output)
        elif returned == "different":
            yield _value_difference(Weight.EXPECTED, "answer", "the result", left.output, right.output)

    def _answer(self, left: Span, right: Span) -> Iterator[SpanDifference]:
        """Compare two answers by preview, since a whole response holds ids that never repeat."""
        old, new = left.output, right.output
        if left.asks or right.asks or not (old and new) or old.preview == new.preview:
            return
        is_prose = min(len(old.preview.split()), len(new.preview.split())) >= _PROSE_WORDS
        reworded = is_prose and _figures(left) == _figures(right)
        yield _value_difference(
            Weight.EXPECTED if reworded else self.data_weight, "answer", "the answer", old, new
        )


def _shown(fields: dict[str, Any], path: str) -> str:
    return quoted(fields[path]) if path in fields else "absent"


def _dated(fields: dict[str, Any], path: str, run: RunTree) -> str:
    """Format an argument. A date near the run's own day also says how near it is."""
    near = [
        days_apart(days, day)
        for day, days in run.distances(fields.get(path)).items()
        if abs(days) <= _NEAR_DAYS
    ]
    return ", ".join([clipped(_shown(fields, path)), *near[:1]])


def _changed(
    weight: Weight, aspect: Aspect, field: str, old: str | None, new: str | None
) -> Iterator[SpanDifference]:
    if old != new:
        yield SpanDifference(
            weight, aspect, f"{field} is {new or 'unset'} (was {old or 'unset'})", old, new, field
        )


def _value_difference(
    weight: Weight, aspect: Aspect, subject: str, old: Value | None, new: Value | None
) -> SpanDifference:
    was, now = (value.preview if value else "nothing" for value in (old, new))
    if old and new and old.items is not None and new.items is not None and old.items != new.items:
        what = f"{subject} has {new.items} items (had {old.items})"
    elif was == now:
        what = f"{subject} differs beyond its preview"
    else:
        start = next((at for at, pair in enumerate(zip(was, now, strict=False)) if pair[0] != pair[1]), 0)
        before, after = (clipped(text if start < 40 else f"…{text[start - 20 :]}", 60) for text in (was, now))
        what = f"{subject} differs: {after} (was {before})"
    return SpanDifference(weight, aspect, what, was, now)


def _effort(left: Span, right: Span) -> Iterator[SpanDifference]:
    """Yield the differences in tokens and time that exceed the usual scatter."""
    for field, old, new in (
        ("tokens in", left.tokens_in, right.tokens_in),
        ("tokens out", left.tokens_out, right.tokens_out),
    ):
        if old is not None and new is not None and abs(new - old) > 0.1 * old:
            yield from _changed(Weight.NOISE, "tokens", field, number(old), number(new))
    if left.duration_s is not None and right.duration_s is not None:
        quick, slow = sorted((left.duration_s, right.duration_s))
        if slow > max(2 * quick, quick + 0.5):
            yield from _changed(
                Weight.NOISE, "time", "time", seconds(left.duration_s), seconds(right.duration_s)
            )


def _model(span: Span) -> str | None:
    return span.model or span.requested_model


def _prompt(span: Span) -> str | None:
    return span.prompt and " ".join(filter(None, (span.prompt, span.prompt_version)))


def _status(span: Span) -> str:
    cause = span.rejection.kind if span.rejection else span.error.type if span.error else None
    return f"{span.status}, {cause}" if cause else span.status


def _score(score: Score | None) -> str | None:
    parts = (score.value, score.of) if score else ()
    return " of ".join(number(part) for part in parts if part is not None) or None


def _figures(span: Span) -> set[str]:
    return {source.value for source in span.sources or ()}
