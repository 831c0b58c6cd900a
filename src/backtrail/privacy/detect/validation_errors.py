"""Finds the rejected input in an error of pydantic, by the field that the error is about."""

from backtrail.privacy.detect.labels import Labels
from backtrail.privacy.detect.match import Match, Pattern
from backtrail.privacy.detect.tables import is_personal
from backtrail.privacy.detect.values import value_of
from backtrail.privacy.normalized_text import NormalizedText

_INPUT = r"""(?:'(?P<single>[^\n]{1,400}?)'|\\*+"(?P<double>[^\n]{1,400}?)\\*+"|(?P<number>-?[\d.]++))"""
_FIELD_ABOVE = Pattern(  # a validator's message may take several lines
    r"\n(?P<path>[\w.`\[][^\n]{0,200}+)\n  (?>(?!, input_type=|\n[\w.]++ \n  )[\s\S])*+\Z"
)
_PRINTED = Pattern(rf"input_value={_INPUT}, input_type=")
_LISTED = Pattern(
    r"""loc\\*+["']: ?[\[(](?P<path>[^\])]{1,200}+)[\])],\s*+\\*+["']msg\\*+["']:[^\n]{0,400}?,\s*+"""
    rf"""\\*+["']input\\*+["']: ?(?:{_INPUT}(?=\s*+[,}}])|.)"""
)
_STEPS = Pattern(r"[A-Za-z_][\w -]*+")
_REACH = 700  # characters of a field and its message


def printed_input(labels: Labels, view: NormalizedText, at: int, end: int) -> list[Match]:
    """Match the input in the text of an error, where the field stands on the line above."""
    plain = view.plain
    given = _PRINTED.regex.match(plain, at)
    field = given and _FIELD_ABOVE.regex.search(plain, max(at - _REACH, 0), at)
    if not (given and field):
        return []
    return _labelled(labels, plain, field["path"], max(map(given.span, (1, 2, 3))))


def listed_input(labels: Labels, view: NormalizedText, at: int, end: int) -> list[Match]:
    """Match the input in an item of `errors()`, as FastAPI and Pydantic AI pass it on."""
    error = _LISTED.regex.match(view.plain, at)
    if not (error and error.lastgroup != "path"):
        return []
    return _labelled(labels, view.plain, error["path"], error.span(error.lastgroup or 0))


def _labelled(labels: Labels, plain: str, path: str, value: tuple[int, int]) -> list[Match]:
    # The field is last in the path, or before an index or the member of a union.
    found = map(labels.of, reversed(_STEPS.regex.findall(path.removesuffix(" "))[-2:]))
    label = next(filter(is_personal, found), None)
    return value_of(label, plain, *value) if label else []
