"""Finds values by the header of their column: in a table of text or HTML, or a list of rows."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import takewhile

from msgspec import structs

from backtrail.privacy.detect.labels import Label, Labels
from backtrail.privacy.detect.match import Match, Pattern
from backtrail.privacy.detect.values import value_of
from backtrail.privacy.normalized_text import NormalizedText

SEPARATORS = (",", ";", "\t", "|", "\n")

_LETTER, _IN_A_HEADER = r"[A-Za-z\x80-\xff]", r"[\w\x80-\xff .()/#*-]"
_REST_OF_HEADER = re.compile(
    rf'(?>{_IN_A_HEADER}{{0,40}}+ *+(?:[,;\t|]|\\+")| ++{_IN_A_HEADER}{{0,40}}+ *+\|){{0,150}}+'
    rf"{_IN_A_HEADER}{{0,40}}+ *+(?<![a-z]\. )\n"
).match
_START_OF_LINE = re.compile(r'.*(?:\n|(?<!\\)"|: ?\\+")', re.DOTALL).match
_START_OF_STRING = re.compile(r'.*(?:(?<!\\)"|: ?\\+")', re.DOTALL).match
_START_OF_ROWS = re.compile(r".*(?:\[|\[\], ?)\[", re.DOTALL).match  # the first row, or one after a blank
_HEADER = re.compile(rf"[*#]*(?:{_LETTER}{_IN_A_HEADER}{{0,39}})?\**").fullmatch
_SENTENCE = re.compile(r"[a-z]+ [A-Za-z]+ .*[a-z][.?!:] *$").search
_QUOTED_HEADER = rf"""(?:\\*+["'](?:{_LETTER}{_IN_A_HEADER}{{0,39}}+)?\\*+["']|null|None)"""
_LIST_OF_HEADERS = Pattern(
    rf"""(?:\[|(?<=\[)\()(?>{_QUOTED_HEADER}, ?)++{_QUOTED_HEADER}[\])], ?(?>\[\], ?)*+"""
    r"""(?:\\*+["']index\\*+["']: ?\[[^][]*+\], ?)?"""  # pandas' orient="split"
    r"""(?:\\*+["']\w{1,12}\\*+["']: ?\[)?(?=[\[(])"""
)
_ITEM = Pattern(
    r"""(?:\\*+"([^"]*?)\\*+"|'([^'"]*+)'|([\w.+-]++))(?:, ?|([\])])(?>, ?\[\])*+(?:, ?[\[(])?)"""
)
_HTML_CELL = Pattern(
    r"<t[dh]\b[^<>]*+>(?>\s*+<(?!/?t[dhr]\b)[^<>]*+>)*+([^<]{0,4096}+)"
    r"(?><(?!/?t[dhr]\b)[^<>]*+>[^<]{0,4096}+){0,20}+</t[dh]>\s*+"
    r"(</tr>(?>\s*+</?t(?:head|body|r)\b[^<>]*+>)*+\s*+)?"
)
_ALIGNED_HEADER = Pattern(r"[A-Za-z#][\w./#-]*+(?:\([sS]\))?(?> [\w.()/#-]++){0,3}+")
_FOLLOWS_A_ROW = Pattern(r'\w  ++\w[^\n"]*+\n(?: *+[=-][ =-]*+\n)?\Z')
_ALIGNED_CELL = Pattern(r"\S++(?> \S++)*+")
_LINE = Pattern(r'([^\n"\\]{0,1000}+)(\n)?')
_RULE = re.compile(r"[+|][=+|-]*?\+[=+|-]*+ *+\n").match  # between the rows of a grid
_LINE_NUMBER = re.compile(r" *+\d{1,6}+(?: *+\t|:)").match
_KEY_AND_VALUE = Pattern(r'\n *+([\w.-]{1,60}+)  ++([^\s"\\]++(?> [^\s"\\]++)*+) *+(?=\n|\\*+")')
_KEY_OF_SERIES = re.compile(r"[A-Za-z_][\w.-]*+   ++\S++(?> \S++)*+ ").fullmatch
_OVER_KEYS = Pattern(
    r"""(?i:key|name|field|property|setting|variable)  ++(?i:value) *+\n(?>[^\n"]++\n)*+\Z"""
)
_TWO_CELLS = Pattern(
    r"""\|? *+(?P<key>[\w .-]{1,60}+) *+(?:[\t|]|[,;](?! ))"""  # prose has a space after a comma
    r"""(?P<value>[^,;\t|\n"\\]++)\|? *+(?=\n|\\*+")"""
)
_OVER_CELLS = Pattern(
    r"""(?i:key|field|property|setting|variable) *+[,;\t|] *+(?i:value)[ |]*+\n(?>[^\n"]++\n)*+\Z"""
)
_NO_CELLS = ("", "null", "None")
_LONGEST_HEADER, _LONGEST_PADDED = 1000, 100_000
_MOST_ROWS_ABOVE = 6  # titles and group headers
_MOST_ODD_ROWS = 2  # in a row: subtotals and section titles

Cells = list[tuple[int, int]]


def column_under(view: NormalizedText, at: int, after: str, labels: Labels) -> list[Match] | None:
    """Return the values below the header at `at`, or None if it is not a header. `after` ends its cell."""
    plain = view.plain
    if not _REST_OF_HEADER(plain, at):
        return None
    line = _START_OF_LINE(plain, max(at - (_LONGEST_PADDED if after == "|" else _LONGEST_HEADER), 0), at)
    if not line:
        return None
    start = line.end()
    separator = after if after != "\n" else max(SEPARATORS[:-1], key=plain[start:at].count)
    before = plain[max(start - _LONGEST_HEADER, 0) : start]
    if string := _START_OF_STRING(before):
        before = before[string.end() :]
    lines = takewhile(str.strip, reversed(before.split("\n")[:-1]))
    above = [[cell.strip(' \\"') for cell in each.split(separator)] for each in lines]
    rows = _rows(plain, start, separator)
    return _column_at(view, at, above, next(rows), rows, labels)


def column_in_lists(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Do the same for `[["id", "surname"], [1, "Li"]]` and `{"columns": [...], "rows": [[...]]}`."""
    plain = view.plain
    start = plain.rfind("[", max(at - _LONGEST_HEADER, 0), at)
    start += plain.startswith("[(", start)  # rows as tuples
    if start < 0 or not (found := _LIST_OF_HEADERS.regex.match(plain, start)):
        return None
    above = []
    if plain[max(start - 3, 0) : start].rstrip().endswith("],"):
        if not (table := _START_OF_ROWS(plain, max(start - _LONGEST_HEADER, 0), start + 1)):
            return None
        earlier = takewhile(lambda row: row[0][0] < start, _listed_rows(plain, table.end()))
        above = [_texts(plain, row) for row in earlier][::-1]
    headers = next(_listed_rows(plain, start + 1), [])
    return _column_at(view, at, above, headers, _listed_rows(plain, found.end() + 1), labels)


def column_in_html(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Do the same for a header in HTML. A row that has both headers and data is a key and its value."""
    plain = view.plain
    row = plain.rfind("<tr", max(at - 2 * _LONGEST_HEADER, 0), at)
    if row < 0 or (start := plain.find("<t", row + 1, at)) < 0:
        return None
    rows = _html_rows(plain, start)
    headers = next(rows, [])
    if not headers:
        return None
    tags = {tag for tag in ("<th", "<td") if plain.find(tag, start, headers[-1][0]) >= 0}
    if len(tags) > 1 or (tags == {"<td"} and len(headers) < 3):
        return None
    is_header = tags == {"<th"}
    return _column_at(view, at, [] if is_header else None, headers, rows, labels) or (
        [] if is_header else None
    )


def column_by_position(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Do the same for columns that are lined up with spaces, as a terminal or a data frame shows them."""
    plain = view.plain
    line = _START_OF_LINE(plain, max(at - _LONGEST_HEADER, 0), at)
    header = line and _LINE.regex.match(plain, line.end())
    if not (header and header[2]):
        return None
    cells = [cell.span() for cell in _ALIGNED_CELL.regex.finditer(plain, *header.span(1))]
    if not all(_ALIGNED_HEADER.regex.fullmatch(plain, *cell) for cell in cells):
        return None
    personal = sum(_is_personal(labels.of(text)) for text in _texts(plain, cells))
    if personal < 2 and _FOLLOWS_A_ROW.regex.search(plain, max(header.start() - 300, 0), header.start()):
        return None
    return _column_at(view, at, [], cells, _aligned_rows(plain, header, cells), labels)


def beside_key(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Return the value in a row of a table of keys and values that is lined up with spaces.

    Its headers are "Key" and "Value", or it has none and its lines are equally long, as in a pandas series.
    """
    plain = view.plain
    start = plain.rfind("\n", max(at - 80, 0), at)
    row = _KEY_AND_VALUE.regex.match(plain, start) if start >= 0 else None
    if not (row and at < row.end(1) and (label := labels.of(row[1]))):
        return None
    is_listed = _OVER_KEYS.regex.search(plain, max(start - 2 * _LONGEST_HEADER, 0), start + 1)
    if is_listed:
        return value_of(label, plain, *row.span(2))
    first = _START_OF_LINE(plain, max(start - _LONGEST_HEADER, 0), start)
    above = first and _KEY_OF_SERIES(plain, first.end(), start)
    if not (above and len(above[0]) == row.end(2) - start):
        return None
    return value_of(label if label.kind == "private" else label.doubted(), plain, *row.span(2)) or None


def in_next_cell(view: NormalizedText, at: int, separator: str, labels: Labels) -> list[Match]:
    """Return the value in a row of two cells whose first is a key.

    Such a row may also be a header, so the value must look the part unless a row above shows that it is not.
    """
    plain = view.plain
    line = separator != "\n" and _START_OF_LINE(plain, max(at - 80, 0), at)
    row = line and _TWO_CELLS.regex.match(plain, line.end())
    if not (row and row.start("key") <= at < row.end("key") and (label := labels.of(row["key"]))):
        return []
    if labels.of(row["value"].strip()):
        return []
    is_data = _OVER_CELLS.regex.search(plain, max(row.start() - 2 * _LONGEST_HEADER, 0), row.start())
    return value_of(label if is_data else label.doubted(), plain, *row.span("value"))


def _column_at(
    view: NormalizedText,
    at: int,
    above: list[list[str]] | None,
    cells: Cells,
    rows: Iterator[Cells],
    labels: Labels,
) -> list[Match] | None:
    """Return the values of the column that `at` is in. `above` has any known rows above, nearest first."""
    plain, may_be_data = view.plain, above is None
    column = next((index for index, (first, last) in enumerate(cells) if first <= at < last), None)
    headers = _texts(plain, cells)
    above = [row for row in above or () if len(row) == len(headers)]
    if column is None or len(headers) < 2 or len(above) > _MOST_ROWS_ABOVE or not all(map(_HEADER, headers)):
        return None
    over = above[0] if above else [""] * len(headers)
    if not (label := _label(over[column], headers[column], labels)):
        return None
    personal = sum(_is_personal(_label(*pair, labels)) for pair in zip(over, headers, strict=True))
    if personal < 2 and (may_be_data or not all(map(_is_title, above))):
        # This may be a row of data that holds the word "email", so a value must look the part.
        label = label.doubted()
    if label.kind == "name" and personal:
        label = structs.replace(label, about_person=True)
    if at < view.reached.get((label, column, len(headers)), 0):
        return []  # a repeated header, whose column has been read
    # A merged cell covers the empty ones to its right.
    merged = len(list(takewhile(lambda header: not header, headers[column + 1 :])))
    return _values(view, rows, len(headers), range(column, column + 1 + merged), label, labels)


def _label(over: str, header: str, labels: Labels) -> Label | None:
    """Return the label of a header, which may take two rows: "First" over "Name"."""
    own = labels.of(header)
    return own if _is_personal(own) or not over else labels.of(f"{over} {header}") or own


def _texts(plain: str, cells: Cells) -> list[str]:
    return ["" if (text := plain[first:last].strip()) in _NO_CELLS else text for first, last in cells]


def _is_title(row: list[str]) -> bool:
    """Return whether a row is a title or a group header, whose merged cells are empty or repeated."""
    cells = row[1:-1] if not row[0] and not row[-1] else row  # Markdown has a separator at each end
    return not any(re.fullmatch(r"[\d.]+|:?-+:?", cell) for cell in cells) and len({"", *cells}) <= len(cells)


def _is_personal(label: Label | None) -> bool:
    return bool(label and label.sure)


def _values(
    view: NormalizedText, rows: Iterator[Cells], width: int, columns: range, label: Label, labels: Labels
) -> list[Match] | None:
    found: list[Match] | None = None
    plain, odd_rows, after_gap = view.plain, 0, False
    for cells in rows:
        line = plain[cells[0][0] : cells[-1][1]]
        if len(cells) != width:
            odd_rows, after_gap = odd_rows + bool(line.strip()), True
            if odd_rows > _MOST_ODD_ROWS:
                break
            continue
        if after_gap and _SENTENCE(line[-200:]):
            break
        text = plain[slice(*cells[columns[0]])].strip()
        # The next table's header ends this one. Just below the header, it means labels down the side.
        if (found is None or after_gap) and _HEADER(text) and _is_personal(labels.of(text)):
            break
        found, odd_rows, after_gap = found or [], 0, False
        view.reached[label, columns[0], width] = cells[-1][1]
        for column in columns:
            found += value_of(label, plain, *cells[column])
    return found


def _rows(plain: str, at: int, separator: str) -> Iterator[Cells]:
    cell_at = _cell(separator).match
    cells: Cells = []
    is_numbered = separator != "\t" and _LINE_NUMBER(plain, at)  # as by `cat -n` or `grep -n`
    while True:
        if not cells and separator == "|" and (rule := _RULE(plain, at)):
            at = rule.end()
        number = _LINE_NUMBER(plain, at) if is_numbered and not cells else None
        if not (cell := cell_at(plain, number.end() if number else at)):
            return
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


def _html_rows(plain: str, at: int) -> Iterator[Cells]:
    cells: Cells = []
    while cell := _HTML_CELL.regex.match(plain, at):
        cells.append(cell.span(1))
        at = cell.end()
        if cell[2]:
            yield cells
            cells = []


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


@cache
def _cell(separator: str) -> re.Pattern[str]:
    stop = re.escape(separator) + r"\n"
    return re.compile(rf'(?: *\\+"([^"\\]*+)\\+" *(?=[{stop}"]|\\+")|([^{stop}"\\]*+))([{stop}]?)')
