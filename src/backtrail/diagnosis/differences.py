"""Describes how two paired spans differ."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from backtrail.diagnosis.run_tree import RunTree
from backtrail.render.formatting import clipped, days_apart, listed, number, quoted, seconds
from backtrail.render.outline import size
from backtrail.trace.format1_previews import words_of
from backtrail.trace.records import Document, Score, Span, Value

Aspect = Literal[
    "missing",
    "added",
    "argument",
    "reply",
    "answer",
    "status",
    "score",
    "version",
    "tokens",
    "time",
    "stop",
    "message",
    "documents",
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
        self._system_prompts: set[tuple[str, str]] = set()  # the pairs that were reported

    def on_entry(self, left: Span, right: Span) -> Iterator[SpanDifference]:
        """Yield the differences in what the spans were given: arguments, versions, model and prompt."""
        if left.kind == "tool":
            yield from self._arguments(left, right, Weight.BEHAVIOUR)
        elif left.purpose:
            yield from self._arguments(left, right, self.data_weight)
        elif left.kind == "model":
            yield from self._messages(left, right)
            yield from self._system_prompt(left, right)
        elif left.is_message:
            yield from self._arguments(left, right, Weight.SETTING)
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

    def _messages(self, left: Span, right: Span) -> Iterator[SpanDifference]:
        roots = self.left.tree[0], self.right.tree[0]
        if left.turn == right.turn == 1 and sameness(*roots, *(root.input for root in roots)) == "different":
            return  # the run's input says it
        old, new = ((span.input and span.input.messages) or [] for span in (left, right))
        was, now = ("\n".join(message.text for message in messages) for messages in (old, new))
        hashes = [[message.hash for message in messages if message.cut] for messages in (old, new)]
        if was != now or (left.hash_key == right.hash_key and hashes[0] != hashes[1]):
            yield _text_difference(Weight.SETTING, "message", "the user's message", was, now)

    def _system_prompt(self, left: Span, right: Span) -> Iterator[SpanDifference]:
        old, new = (span.input and span.input.system for span in (left, right))
        if not (old and new) or left.hash_key != right.hash_key or _prompt(left) != _prompt(right):
            return
        if old != new and (old.hash, new.hash) not in self._system_prompts:
            self._system_prompts.add((old.hash, new.hash))
            was, now = (f"#{each.hash[:4]}, {size(each.size)}" for each in (old, new))
            yield from _changed(Weight.SETTING, "version", "the system prompt", was, now)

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
            elif clipped(was) == clipped(now) and was != now:
                yield _text_difference(weight, "argument", path, was, now)._replace(field=path)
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
        is_call = left.kind == "tool" or left.purpose
        if returned != "same" and (what := _documents_difference(left, right)):
            yield SpanDifference(self.data_weight, "documents", what)
        elif returned == "not comparable" and is_call:
            yield SpanDifference(
                Weight.NOISE, "reply", "the replies are not comparable: no hashes under one key"
            )
        elif returned == "different" and is_call:
            weight = Weight.NOISE if self._moved_with_the_day(left, right) else self.data_weight
            yield _value_difference(weight, "reply", "the reply", left.output, right.output)
        elif returned == "different":
            yield _value_difference(Weight.EXPECTED, "answer", "the result", left.output, right.output)

    def _answer(self, left: Span, right: Span) -> Iterator[SpanDifference]:
        """Compare two answers by their words, since a whole response holds ids that never repeat."""
        old, new = left.output, right.output
        if not (old and new) or bool(left.asks) != bool(right.asks):  # calls have rows of their own
            return
        was, now = words_of(left), words_of(right)
        subject = "the text beside its calls" if left.asks else "the answer"
        if was == now and (not (old.cut and new.cut) or sameness(left, right, old, new) == "same"):
            return
        if was == now and not (old.text_hash and new.text_hash and left.hash_key == right.hash_key):
            what = f"{subject} is not comparable beyond its preview"
            yield SpanDifference(Weight.NOISE if left.asks else Weight.SETTING, "answer", what, was, now)
        elif was != now or old.text_hash != new.text_hash:
            is_prose = min(len(was.split()), len(now.split())) >= _PROSE_WORDS
            reworded = is_prose and _figures(left) == _figures(right)
            weight = Weight.SETTING if left.asks else Weight.EXPECTED if reworded else self.data_weight
            yield _text_difference(weight, "answer", subject, was, now)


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
    was, now = (value.text if value else "nothing" for value in (old, new))
    if old and new and old.items is not None and new.items is not None and old.items != new.items:
        return SpanDifference(weight, aspect, f"{subject} has {new.items} items (had {old.items})", was, now)
    return _text_difference(weight, aspect, subject, was, now)


def _text_difference(weight: Weight, aspect: Aspect, subject: str, was: str, now: str) -> SpanDifference:
    if was == now:
        return SpanDifference(weight, aspect, f"{subject} differs beyond its preview", was, now)
    start = next(at for at, (old, new) in enumerate(zip_longest(was, now)) if old != new)
    before, after = (
        clipped(text if start < 40 else f"…{text[start - 20 :]}", 60) or "nothing" for text in (was, now)
    )
    return SpanDifference(weight, aspect, f"{subject} differs: {after} (was {before})", was, now)


def _documents_difference(left: Span, right: Span) -> str | None:
    """Say which documents were found, lost, changed or moved. Scores alone are left to the reply's hash."""
    old, new = (_by_label((span.output and span.output.documents) or []) for span in (left, right))
    if left.hash_key != right.hash_key:
        changed = [label for label in new if label in old and old[label].text != new[label].text]
    else:
        changed = [label for label in new if label in old and old[label].hash != new[label].hash]
    groups = (
        ("finds", [label for label in new if label not in old]),
        ("misses", [label for label in old if label not in new]),
        ("has other text in", changed),
    )
    parts = [f"{verb} {clipped(listed(labels), 120)}" for verb, labels in groups if labels]
    if not parts and list(old) != list(new):
        return f"ranks its documents {clipped(', '.join(new))} (was {clipped(', '.join(old))})"
    return "; ".join(parts) or None


def _by_label(documents: Sequence[Document]) -> dict[str, Document]:
    """Name each document. One that has no name of its own goes by its first words."""
    counts = Counter(document.label for document in documents)
    return {
        each.label
        if each.label and counts[each.label] == 1
        else f"{each.label or ''} “{clipped(each.text, 40)}”".strip(): each
        for each in documents
    }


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
