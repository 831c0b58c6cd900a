"""Compares two runs span by span."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from backtrail.diagnosis.alignment import align
from backtrail.diagnosis.differences import Aspect, Differ, Sameness, SpanDifference, Weight, sameness
from backtrail.diagnosis.run_tree import RunTree
from backtrail.render.formatting import clipped, listed
from backtrail.render.outline import title
from backtrail.trace.records import Span, Summary


class Difference(Struct, kw_only=True):
    left: str | None  # span ids; None on the side that has no such span
    right: str | None
    what: str  # names the span, and speaks of the right run: "start is 2026-09-19 (was 2026-09-20)"
    aspect: Aspect
    name: str  # the span's
    field: str | None = None  # an argument's path
    left_value: str | None = None
    right_value: str | None = None
    minor: bool = False  # expected between any two runs, so never the first difference


class ComparisonRow(Struct):
    left: Span | None
    right: Span | None
    depth: int
    differences: list[int]  # places in `Comparison.differences`
    data: Sameness | None = None  # a tool's reply, by hash


class Comparison(Struct, kw_only=True):
    first_difference: Difference | None
    differences: list[Difference]  # behaviour first, then data, versions and the minor; each as it happened
    left: Summary  # with one run given, the good one
    right: Summary
    rows: list[ComparisonRow]  # both trees, aligned


def compare_runs(left: RunTree, right: RunTree) -> Comparison:
    rows = [
        ComparisonRow(old, new, depth, [], _data(old, new))
        for old, new, depth in align(left.tree, right.tree)
    ]
    differences: list[Difference] = []
    for row, found in sorted(_walk(rows, Differ(left, right)), key=lambda pair: pair[1].weight):
        row.differences.append(len(differences))
        differences.append(_difference(row, found))
    first = differences[0] if differences and not differences[0].minor else None
    return Comparison(
        first_difference=first, differences=differences, left=left.run, right=right.run, rows=rows
    )


def _data(left: Span | None, right: Span | None) -> Sameness | None:
    return (
        sameness(left, right, left.output, right.output)
        if left and right and (left.kind == "tool" or left.purpose)
        else None
    )


def _walk(rows: list[ComparisonRow], differ: Differ) -> Iterator[tuple[ComparisonRow, SpanDifference]]:
    """Yield the differences in the order of events: a span's outcome comes after those of its children."""
    entered: list[ComparisonRow] = []

    def leave(depth: int) -> Iterator[tuple[ComparisonRow, SpanDifference]]:
        while entered and entered[-1].depth >= depth:
            row = entered.pop()
            if row.left and row.right:
                yield from ((row, found) for found in differ.on_exit(row.left, row.right))

    for row in rows:
        yield from leave(row.depth)
        findings: Iterable[SpanDifference] = ()
        if row.left and row.right:
            findings = differ.on_entry(row.left, row.right)
        elif (span := row.left or row.right) and _is_reported(span, entered[-1]):
            findings = [_unpaired(span, added=span is row.right)]
        yield from ((row, found) for found in findings)
        entered.append(row)
    yield from leave(0)


def _is_reported(span: Span, parent: ComparisonRow) -> bool:
    """Return whether an unpaired span is reported.

    An added step is one difference, not one for each child. An implicit step is reported through its calls.
    """
    if span.is_implicit_step:
        return False
    around = parent.left or parent.right
    if around and around.is_implicit_step and not (parent.left and parent.right):
        return not span.asks
    return bool(parent.left and parent.right)


def _unpaired(span: Span, added: bool) -> SpanDifference:
    asked = listed([ask.name for ask in span.asks or ()])
    shown = span.input if span.kind in ("tool", "other") else None if asked else span.output
    about = clipped(shown.preview) if shown else asked
    noun = "step" if span.kind == "step" else "message" if span.is_message else "call"
    what = f"this {noun} is {'added' if added else 'missing'}"
    only_talk = span.kind == "model" and not span.asks  # a call that differs later says more
    weight = Weight.EXPECTED if only_talk else Weight.BEHAVIOUR
    return SpanDifference(weight, "added" if added else "missing", f"{what} ({about})" if about else what)


def _difference(row: ComparisonRow, found: SpanDifference) -> Difference:
    name = next(title(span) for span in (row.right, row.left) if span)
    return Difference(
        left=row.left.id if row.left else None,
        right=row.right.id if row.right else None,
        what=f"{name}: {found.what}",
        aspect=found.aspect,
        name=name,
        field=found.field,
        left_value=found.left,
        right_value=found.right,
        minor=found.weight == Weight.NOISE,
    )
