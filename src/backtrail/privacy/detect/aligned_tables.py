"""Finds the values under or beside a key in a table that is lined up with spaces."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from backtrail.privacy.detect.labels import Labels
from backtrail.privacy.detect.match import Match, Pattern
from backtrail.privacy.detect.tables import (
    LONGEST_HEADER,
    START_OF_LINE,
    Cells,
    cell_texts,
    column_at,
    is_personal,
)
from backtrail.privacy.detect.values import value_of
from backtrail.privacy.normalized_text import NormalizedText

_ALIGNED_HEADER = Pattern(r"[A-Za-z#][\w./#-]*+(?:\([sS]\))?(?> [\w.()/#-]++){0,3}+")
_FOLLOWS_A_ROW = Pattern(r'\w  ++\w[^\n"]*+\n(?: *+[=-][ =-]*+\n)?\Z')
_REST_OF_WORDS = re.compile(r"(?>[\w/#() -]++|\.++(?<=\.{3})|\.\b)*+(?=\n)").match
_WORDS_OF_HEADER = re.compile(r" *+(?>(?:[A-Za-z#][\w./#()-]*+|\.{3}) ++){2,}+").fullmatch
_WORD = re.compile(r"\S++").finditer
_ENDS_A_CELL = re.compile(r'\S[ "\\]').match
_LAST_CELL = re.compile(r"(?<!\S)(\S++(?> \S++)*+)\Z").search
_ALIGNED_CELL = Pattern(r"\S++(?> \S++)*+")
_LINE = Pattern(r'([^\n"\\]{0,1000}+)(\n)?')
_KEY_AND_VALUE = Pattern(r'\n *+([\w.-]{1,60}+)  ++([^\s"\\]++(?> [^\s"\\]++)*+) *+(?=\n|\\*+")')
_KEY_OF_SERIES = re.compile(r"[A-Za-z_][\w.-]*+   ++\S++(?> \S++)*+ ").fullmatch
_OVER_KEYS = Pattern(
    r"""(?i:key|name|field|property|setting|variable)  ++(?i:value) *+\n(?>[^\n"]++\n)*+\Z"""
)
_SAMPLED_ROWS = 20


def column_by_position(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Return the values below the header at `at`, in a table as a terminal shows it."""
    plain = view.plain
    line = START_OF_LINE(plain, max(at - LONGEST_HEADER, 0), at)
    header = line and _LINE.regex.match(plain, line.end())
    if not (header and header[2]):
        return None
    cells = [cell.span() for cell in _ALIGNED_CELL.regex.finditer(plain, *header.span(1))]
    if not all(_ALIGNED_HEADER.regex.fullmatch(plain, *cell) for cell in cells):
        return None
    personal = sum(is_personal(labels.of(text)) for text in cell_texts(plain, cells))
    if personal < 2 and _FOLLOWS_A_ROW.regex.search(plain, max(header.start() - 300, 0), header.start()):
        return None
    return column_at(view, at, [], cells, _aligned_rows(plain, header, cells), labels)


def column_flush_right(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Do the same for a printed data frame, whose columns may be only one space apart.

    Its lines are equally long, and a column ends where its header and its cells do.
    """
    plain = view.plain
    rest = _REST_OF_WORDS(plain, at, at + LONGEST_HEADER)
    line = rest and START_OF_LINE(plain, max(at - LONGEST_HEADER, 0), at)
    if not (rest and line and _WORDS_OF_HEADER(plain, start := line.end(), end := rest.end())):
        return None
    sample = list(islice(_equally_long(plain, start, end), _SAMPLED_ROWS))
    ends = (word.end() - start for word in _WORD(plain, start, end))
    filled = [row for row in sample if plain[row + end - start - 2] != " "]  # one may only name the index
    edges = [edge for edge in ends if filled and all(_ENDS_A_CELL(plain, row + edge - 1) for row in filled)]
    if len(edges) < 2 or not any(plain.find("  ", row, row + edges[-1]) >= 0 for row in (start, *filled)):
        return None

    def cells_of(row: int) -> Cells:
        found = (_LAST_CELL(plain, row + first, row + last) for first, last in pairwise([0, *edges]))
        return [cell.span(1) if cell and cell[1] != "..." else (row, row) for cell in found]

    rows = map(cells_of, _equally_long(plain, start, end))
    return column_at(view, at, [], cells_of(start), rows, labels)


def _equally_long(plain: str, start: int, end: int) -> Iterator[int]:
    """Yield the start of each line that follows this one and is as long. A blank stands before each break."""
    row = end + 1
    while (line := _LINE.regex.match(plain, row)) and len(line[1]) + (not line[2]) == end - start:
        yield row
        row = line.end()


def beside_key(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Return the value in a row of a table of keys and values that is lined up with spaces.

    Its headers are "Key" and "Value", or it has none and its lines are equally long, as in a pandas series.
    """
    plain = view.plain
    start = plain.rfind("\n", max(at - 80, 0), at)
    row = _KEY_AND_VALUE.regex.match(plain, start) if start >= 0 else None
    if not (row and at < row.end(1) and (label := labels.of(row[1]))):
        return None
    is_listed = _OVER_KEYS.regex.search(plain, max(start - 2 * LONGEST_HEADER, 0), start + 1)
    if is_listed:
        return value_of(label, plain, *row.span(2))
    first = START_OF_LINE(plain, max(start - LONGEST_HEADER, 0), start)
    above = first and _KEY_OF_SERIES(plain, first.end(), start)
    if not (above and len(above[0]) == row.end(2) - start):
        return None
    return value_of(label if label.kind == "private" else label.doubted(), plain, *row.span(2)) or None


def _aligned_rows(plain: str, header: re.Match[str], headers: Cells) -> Iterator[Cells]:
    """Yield each line's cells. One belongs to the header that it starts or ends with, or else by count."""
    at = header.end()
    while (line := _LINE.regex.match(plain, at)) and line[1].strip():
        cells = [cell.span() for cell in _ALIGNED_CELL.regex.finditer(plain, *line.span(1))]
        if len(cells) != len(headers):
            shift, empty = at - header.start(), (at, at)
            starts, ends = ({cell[side] - shift: cell for cell in cells} for side in (0, 1))
            cells = [starts.get(first) or ends.get(last) or empty for first, last in headers]
            if len(cells) - cells.count(empty) < 2:
                return
        yield cells
        at = line.end()
