"""Prints a comparison of two runs in the terminal."""

from collections.abc import Iterator

from backtrail.cli.output import say
from backtrail.diagnosis.compare import Comparison, ComparisonRow
from backtrail.render.formatting import dollars, number, seconds
from backtrail.render.outline import title
from backtrail.trace.records import Summary

_MOST_ROWS = 200
_MOST_NOTES = 8  # under one span
_DATA = {"same": "same data", "different": "other data", "not comparable": "data not comparable", None: ""}


def print_comparison(comparison: Comparison) -> None:
    for label, run in (("was ", comparison.left), ("now ", comparison.right)):
        say((label, "dim"), (run.name, "bold"), (f"  {_figures(run)}", "dim"))
    say()
    if first := comparison.first_difference:
        say(("First difference  ", "bold red"), (first.what, "bold"))
    else:
        say(("No difference" + (" that matters" if comparison.differences else "") + ".", "bold green"))
    say()
    rows = comparison.rows
    if len(rows) > _MOST_ROWS:
        rows = [row for row in rows if row.differences or _mark(row)[0] != " "][:_MOST_ROWS]
    for row in rows:
        _print_row(row, comparison)
    if left_out := len(comparison.rows) - len(rows):
        say((f"… and {left_out:,} more spans; --json has them all.", "dim"))


def _figures(run: Summary) -> str:
    def known() -> Iterator[str]:
        yield run.stop + (", marked wrong" if run.wrong else "")
        if run.tokens_in is not None:
            yield f"{number(run.tokens_in)} tokens in, {number(run.tokens_out)} out"
        if run.cost is not None:
            yield dollars(run.cost)
        if run.duration_s is not None:
            yield seconds(run.duration_s)

    return " · ".join(known())


def _mark(row: ComparisonRow) -> tuple[str, str]:
    return ("+", "green") if not row.left else ("-", "red") if not row.right else (" ", "")


def _print_row(row: ComparisonRow, comparison: Comparison) -> None:
    span = next(span for span in (row.right, row.left) if span)
    differences = [comparison.differences[place] for place in row.differences]
    mark, colour = _mark(row)
    if mark == " " and not all(difference.minor for difference in differences):
        mark, colour = "≠", "yellow"
    indent = "  " * min(row.depth, 12)
    name = f"{span.name} {span.turn}" if span.is_implicit_step else title(span)
    say((f"{mark} {indent}{name}", colour), (f"  {_DATA[row.data]}".rstrip(), "dim"))
    for difference in differences[:_MOST_NOTES]:
        style = "bold" if difference == comparison.first_difference else "dim" if difference.minor else ""
        say((f"  {indent}  · {difference.what.removeprefix(f'{difference.name}: ')}", style))
    if len(differences) > _MOST_NOTES:
        say((f"  {indent}  · and {len(differences) - _MOST_NOTES} more", "dim"))
