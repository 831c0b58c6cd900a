"""Finds values by their column in SQL: an INSERT, a PostgreSQL dump, or the parameters of a statement."""

from backtrail.privacy.detect.labels import Label, Labels
from backtrail.privacy.detect.match import Match, Pattern
from backtrail.privacy.detect.tables import Cells
from backtrail.privacy.detect.values import value_of
from backtrail.privacy.normalized_text import NormalizedText

_INSERT = Pattern(
    r"""(?i:insert\s++into)\s++[^\s(]{1,100}+\s*+\(([\w\s,`"\\\[\]]{1,2000}+)\)\s*+(?i:values)\s*+\("""
)
_SQL_VALUE = Pattern(
    r"""\s*+(?:[NE]?'((?>[^'"]|''|(?<=\\)")*+)'|(-?[\d.]++)|[\w$?:%]++(?:\([^()]*+\))?)"""
    r"\s*+(?:,|(\))(?:\s*+,\s*+\()?)"
)
_COPY = Pattern(r"""COPY [^\s(]{1,100}+ \(([\w ,"\\]{1,2000}+)\) FROM stdin; *+\n""")
_COPIED_CELL = Pattern(r"""(?!\\++\.)(?:\\++N|((?>[^\t\n"]|(?<=\\)")*+)) *+([\t\n]?)""")
_WITH_PARAMETERS = Pattern(r"SQL: ([^\[\]]{1,4000}+)\] *+\n\[parameters: \[?\(")
_PLACEHOLDER = Pattern(r"""(?:\b(\w++)[\\"`]*+ ?(?:=|I?LIKE) ?)?(?:\?|%s|\$(\d{1,4}))""")
_PARAMETER = Pattern(
    r"""(?:b?'([^\n]{0,400}?)'|\\++"([^"\n]{0,400}?)\\++"|(-?[\d.]++)|[\w.]++(?:\([^()]{0,200}+\))?)"""
    r"(?:(,?\))(?:, \()?|, )"
)


def inserted(labels: Labels, view: NormalizedText, at: int, end: int) -> list[Match]:
    """Return the values of an SQL INSERT, by the columns that it names."""
    plain = view.plain
    if not (statement := _INSERT.regex.match(plain, at)):
        return []
    columns = list(map(labels.of, statement[1].split(",")))
    found: list[Match] = []
    at, cells = statement.end(), list[tuple[int, int]]()
    while len(cells) < len(columns) and (value := _SQL_VALUE.regex.match(plain, at)):
        cells.append(max(value.span(1), value.span(2)))
        at = value.end()
        if value[3]:
            found += _in_row(plain, columns, cells)
            cells = []
    return found + _in_row(plain, columns, cells)


def copied(labels: Labels, view: NormalizedText, at: int, end: int) -> list[Match]:
    """Return the values of a COPY in a PostgreSQL dump, by the columns that it names."""
    plain = view.plain
    if at < view.reached.get(_COPY, 0) or not (statement := _COPY.regex.match(plain, at)):
        return []
    columns = list(map(labels.of, statement[1].split(",")))
    found: list[Match] = []
    at, cells = statement.end(), []
    while cell := _COPIED_CELL.regex.match(plain, at):
        cells.append(cell.span(1))
        view.reached[_COPY] = at = cell.end()
        if cell[2] != "\t":
            found += _in_row(plain, columns, cells) if len(cells) == len(columns) else []
            cells = []
        if not cell[2]:
            break
    return found


def bound(labels: Labels, view: NormalizedText, at: int, end: int) -> list[Match]:
    """Return the parameters in an error of SQLAlchemy, by the columns that their placeholders stand for."""
    plain = view.plain
    if not (error := _WITH_PARAMETERS.regex.match(plain, at)):
        return []
    placeholders = sorted(_PLACEHOLDER.regex.findall(error[1]), key=lambda each: int(each[1] or 0))
    names = [name for name, _ in placeholders]
    if insert := _INSERT.regex.match(error[1]):
        listed = insert[1].split(",")
        rows, rest = divmod(names.count(""), len(listed))
        names = [] if rest else [*listed * rows, *filter(None, names)]
    columns = list(map(labels.of, names))
    found: list[Match] = []
    at, cells = error.end(), []
    while value := _PARAMETER.regex.match(plain, at):
        cells.append(max(map(value.span, (1, 2, 3))))
        at = value.end()
        if value[4]:
            found += _in_row(plain, columns, cells)
            cells = []
    return found + _in_row(plain, columns, cells)


def _in_row(plain: str, columns: list[Label | None], cells: Cells) -> list[Match]:
    pairs = zip(columns, cells, strict=False)
    return [
        match for label, cell in pairs if label and cell[0] >= 0 for match in value_of(label, plain, *cell)
    ]
