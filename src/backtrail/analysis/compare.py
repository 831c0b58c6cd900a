"""Two runs side by side."""

from typing import Literal

from msgspec import Struct

from backtrail.trace.records import Span, Summary

Aspect = Literal[
    "missing", "added", "argument", "reply", "answer", "status", "score", "version", "tokens", "time", "stop"
]


class Difference(Struct, kw_only=True):
    left: str | None  # span ids; None on the side that has no such span
    right: str | None
    what: str  # a whole sentence
    aspect: Aspect
    name: str  # the span's
    field: str | None = None  # an argument's path
    left_value: str | None = None
    right_value: str | None = None
    minor: bool = False  # expected between any two runs, so never the first difference


class Row(Struct):
    left: Span | None
    right: Span | None
    depth: int
    differences: list[int]  # places in `Comparison.differences`
    data: Literal["same", "different", "not comparable"] | None = None  # a tool's reply, by hash


class Comparison(Struct, kw_only=True):
    first_difference: Difference | None
    differences: list[Difference]  # in tree order, the minor ones last
    left: Summary  # with one run given, the good one
    right: Summary
    rows: list[Row]  # both trees, aligned
