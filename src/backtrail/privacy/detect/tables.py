"""Values found by the head of their column, in CSV, tab-separated and Markdown tables, and lists of rows."""

import re
from collections.abc import Iterator
from functools import cache

from msgspec import structs

from backtrail.privacy.detect.labels import Label, Labels
from backtrail.privacy.detect.match import Match, Pattern
from backtrail.privacy.detect.values import value_of

SEPARATORS = (",", ";", "\t", "|", "\n")

_REST_OF_HEAD = re.compile(
    r'(?:[\w .()/#*-]{0,40}+(?:[,;\t|]|\\+")){0,150}+[\w .()/#*-]{0,40}+(?<![a-z]\. )\n'
).match
_START_OF_LINE = re.compile(r'.*(?:\n|(?<!\\)"|: ?\\+")', re.DOTALL).match
_HEAD = re.compile(r"[*#]*(?:[A-Za-z][\w .()/#-]{0,39})?\**").fullmatch
_QUOTED_HEAD = r"""\\*+["'][A-Za-z][\w .-]{0,39}+\\*+["']"""
_LIST_OF_HEADS = Pattern(
    rf"""\[(?:{_QUOTED_HEAD}, ?)++{_QUOTED_HEAD}\], ?(?:\\*+["']\w{{1,12}}\\*+["']: ?\[)?(?=[\[(])"""
)
_ITEM = Pattern(r"""(?:\\*+"([^"]*?)\\*+"|'([^'"]*+)'|([\w.+-]++))(?:, ?|([\])])(?:, ?[\[(])?)""")
_LONGEST_HEAD = 1000

Cells = list[tuple[int, int]]


def column_under(plain: str, at: int, after: str, labels: Labels) -> list[Match] | None:
    """None unless the word at `at` is in the first line of a table. `after` is what ends its cell."""
    if not _REST_OF_HEAD(plain, at):
        return None
    line = _START_OF_LINE(plain, max(at - _LONGEST_HEAD, 0), at)
    if not line:
        return None
    start = line.end()
    separator = after if after != "\n" else max(SEPARATORS[:-1], key=plain[start:at].count)
    rows = _rows(plain, start, separator)
    heads = next(rows)
    above = plain[max(start - _LONGEST_HEAD, 0) : start].split("\n")[-2:-1]
    if above and above[0].count(separator) >= len(heads) - 1:
        return None
    return _column_at(plain, at, heads, rows, labels)


def column_in_lists(plain: str, at: int, labels: Labels) -> list[Match] | None:
    """The same for `[["id", "surname"], [1, "Li"]]` and `{"columns": [...], "rows": [[...]]}`."""
    start = plain.rfind("[", max(at - _LONGEST_HEAD, 0), at)
    if start < 0 or plain[max(start - 3, 0) : start].rstrip().endswith("],"):  # not the first row
        return None
    if not (found := _LIST_OF_HEADS.regex.match(plain, start)):
        return None
    heads = next(_listed_rows(plain, start + 1), [])
    return _column_at(plain, at, heads, _listed_rows(plain, found.end() + 1), labels)


def _column_at(
    plain: str, at: int, heads: Cells, rows: Iterator[Cells], labels: Labels
) -> list[Match] | None:
    column = next((index for index, (first, last) in enumerate(heads) if first <= at < last), None)
    if column is None or len(heads) < 2 or not all(_HEAD(plain[first:last].strip()) for first, last in heads):
        return None
    if not (label := labels.of(plain[slice(*heads[column])])):
        return None
    if label.kind == "name" and any(_is_personal(labels.of(plain[slice(*head)])) for head in heads):
        label = structs.replace(label, about_person=True)
    return _column(plain, rows, len(heads), column, label, labels)


def _is_personal(label: Label | None) -> bool:
    return bool(label and label.sure)


def _column(
    plain: str, rows: Iterator[Cells], width: int, column: int, label: Label, labels: Labels
) -> list[Match] | None:
    found: list[Match] | None = None
    for cells in rows:
        if len(cells) != width:
            break
        if found is None:
            below = plain[slice(*cells[column])].strip()
            if _HEAD(below) and _is_personal(labels.of(below)):
                break  # labels down the side, not along the top
            found = []
        found += value_of(label, plain, *cells[column])
    return found


def _rows(plain: str, at: int, separator: str) -> Iterator[Cells]:
    cell_at = _cell(separator).match
    cells: Cells = []
    while cell := cell_at(plain, at):
        cells.append(cell.span(1 if cell[1] is not None else 2))
        at = cell.end()
        if cell[3] != separator:
            yield cells
            if not cell[3]:
                return
            cells = []


def _listed_rows(plain: str, at: int) -> Iterator[Cells]:
    cells: Cells = []
    while item := _ITEM.regex.match(plain, at):
        cells.append(max(map(item.span, (1, 2, 3))))
        at = item.end()
        if item[4]:
            yield cells
            cells = []


@cache
def _cell(separator: str) -> re.Pattern[str]:
    stop = re.escape(separator) + r"\n"
    return re.compile(rf'(?: *\\+"([^"\\]*+)\\+" *(?=[{stop}"]|\\+")|([^{stop}"\\]*+))([{stop}]?)')
