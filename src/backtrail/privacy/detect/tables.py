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

_LETTER, _IN_A_HEADER = r"[A-Za-z\x80-\xff]", r"[\w\x80-\xff .()/#*`-]"
_REST_OF_HEADER = re.compile(
    rf'(?>{_IN_A_HEADER}{{0,40}}+ *+(?:[,;\t|]|\\+")| ++{_IN_A_HEADER}{{0,40}}+ *+\|){{0,150}}+'
    rf"{_IN_A_HEADER}{{0,40}}+ *+(?<![a-z]\. )\n"
).match
START_OF_LINE = re.compile(r'.*(?:\n|(?<!\\)"|: ?\\+")', re.DOTALL).match
_LEAD_IN = re.compile(r"[\w ]{1,80}+: ").match  # before a header, on the same line
_START_OF_STRING = re.compile(r'.*(?:(?<!\\)"|: ?\\+")', re.DOTALL).match
_START_OF_ROWS = re.compile(r".*(?:\[|\[\], ?)\[", re.DOTALL).match  # the first row, or one after a blank
_HEADER = re.compile(rf">|[*#`]*(?:{_LETTER}{_IN_A_HEADER}{{0,39}})?\**").fullmatch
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
_RULE = re.compile(r"[+|][=+|-]*?\+[=+|-]*+ *+\n").match  # between the rows of a grid
_UNDERLINED = re.compile(r"\n\|? *+:?-{3}").match  # as the header of the next Markdown table is
_LINE_NUMBER = re.compile(r" *+\d{1,6}+(?: *+\t|:)").match
_TWO_CELLS = Pattern(  # prose has a space after a comma
    r"""(?:> )?\|? *+[*`]*+(?P<key>[\w .-]{1,60}+)[:*`]*+ *+(?:[\t|]|[,;](?! ))"""
    r"""(?P<value>[^,;\t|\n"\\]++)\|? *+(?=\n|\\*+")"""
)
_OVER_CELLS = Pattern(
    r"""(?i:key|field|property|setting|variable) *+[,;\t|] *+(?i:value)[ |]*+\n(?>[^\n"]++\n)*+\Z"""
)
_NO_CELLS = ("", "null", "None")
LONGEST_HEADER, _LONGEST_PADDED = 1000, 100_000
_MOST_ROWS_ABOVE = 6  # titles and group headers
_MOST_ODD_ROWS = 2  # in a row: subtotals and section titles

Cells = list[tuple[int, int]]


def column_under(view: NormalizedText, at: int, after: str, labels: Labels) -> list[Match] | None:
    """Return the values below the header at `at`, or None if it is not a header. `after` ends its cell."""
    plain = view.plain
    if not _REST_OF_HEADER(plain, at):
        return None
    line = START_OF_LINE(plain, max(at - (_LONGEST_PADDED if after == "|" else LONGEST_HEADER), 0), at)
    if not line:
        return None
    lead_in = _LEAD_IN(plain, line.end(), at)
    start = (lead_in or line).end()
    separator = after if after != "\n" else max(SEPARATORS[:-1], key=plain[start:at].count)
    before = plain[max(start - LONGEST_HEADER, 0) : start]
    if string := _START_OF_STRING(before):
        before = before[string.end() :]
    lines = takewhile(str.strip, reversed(before.split("\n")[:-1]))
    above = [[cell.strip(' \\"') for cell in each.split(separator)] for each in lines]
    rows = _rows(plain, start, separator)
    return column_at(view, at, above, next(rows), rows, labels)


def column_in_lists(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Do the same for `[["id", "surname"], [1, "Li"]]` and `{"columns": [...], "rows": [[...]]}`."""
    plain = view.plain
    start = plain.rfind("[", max(at - LONGEST_HEADER, 0), at)
    start += plain.startswith("[(", start)  # rows as tuples
    if start < 0 or not (found := _LIST_OF_HEADERS.regex.match(plain, start)):
        return None
    above = []
    if plain[max(start - 3, 0) : start].rstrip().endswith("],"):
        if not (table := _START_OF_ROWS(plain, max(start - LONGEST_HEADER, 0), start + 1)):
            return None
        earlier = takewhile(lambda row: row[0][0] < start, _listed_rows(plain, table.end()))
        above = [cell_texts(plain, row) for row in earlier][::-1]
    headers = next(_listed_rows(plain, start + 1), [])
    return column_at(view, at, above, headers, _listed_rows(plain, found.end() + 1), labels)


def column_in_html(view: NormalizedText, at: int, labels: Labels) -> list[Match] | None:
    """Do the same for a header in HTML. A row that has both headers and data is a key and its value."""
    plain = view.plain
    row = plain.rfind("<tr", max(at - 2 * LONGEST_HEADER, 0), at)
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
    return column_at(view, at, [] if is_header else None, headers, rows, labels) or (
        [] if is_header else None
    )


def in_next_cell(view: NormalizedText, at: int, labels: Labels) -> list[Match]:
    """Return the value in a row of two cells whose first is a key.

    Such a row may also be a header, so the value must look the part unless a row above shows that it is not.
    """
    plain = view.plain
    line = START_OF_LINE(plain, max(at - 80, 0), at)
    row = line and _TWO_CELLS.regex.match(plain, line.end())
    if not (row and row.start("key") <= at < row.end("key") and (label := labels.of(row["key"]))):
        return []
    if labels.of(row["value"].strip()):
        return []
    is_data = _OVER_CELLS.regex.search(plain, max(row.start() - 2 * LONGEST_HEADER, 0), row.start())
    return value_of(label if is_data else label.doubted(), plain, *row.span("value"))


def column_at(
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
    headers = cell_texts(plain, cells)
    above = [row for row in above or () if len(row) == len(headers)]
    if column is None or len(headers) < 2 or len(above) > _MOST_ROWS_ABOVE or not all(map(_HEADER, headers)):
        return None
    over = above[0] if above else [""] * len(headers)
    if not (label := _label(over[column], headers[column], labels)):
        return None
    personal = sum(is_personal(_label(*pair, labels)) for pair in zip(over, headers, strict=True))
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
    return own if is_personal(own) or not over else labels.of(f"{over} {header}") or own


def cell_texts(plain: str, cells: Cells) -> list[str]:
    return ["" if (text := plain[first:last].strip()) in _NO_CELLS else text for first, last in cells]


def _is_title(row: list[str]) -> bool:
    """Return whether a row is a title or a group header, whose merged cells are empty or repeated."""
    cells = row[1:-1] if not row[0] and not row[-1] else row  # Markdown has a separator at each end
    return not any(re.fullmatch(r"[\d.]+|:?-+:?", cell) for cell in cells) and len({"", *cells}) <= len(cells)


def is_personal(label: Label | None) -> bool:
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
        if after_gap and (_SENTENCE(line[-200:]) or (found and _UNDERLINED(plain, cells[-1][1]))):
            break
        text = plain[slice(*cells[columns[0]])].strip()
        # The next table's header ends this one. Just below the header, it means labels down the side.
        if (found is None or after_gap) and _HEADER(text) and is_personal(labels.of(text)):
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


@cache
def _cell(separator: str) -> re.Pattern[str]:
    stop = re.escape(separator) + r"\n"
    bare = rf'[^{stop}"\\]*+(?>\\++\|[^{stop}"\\]*+)*+'  # Markdown escapes a bar in a cell
    return re.compile(rf'(?: *\\+"([^"\\]*+)\\+" *(?=[{stop}"]|\\+")|({bare}))([{stop}]?)')
