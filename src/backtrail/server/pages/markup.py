"""Turns stored text into HTML. Only this module marks anything safe, and it escapes all text first."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import ijson
from markupsafe import Markup, escape

from backtrail.llm.messages import parse_embedded_json
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.render.formatting import quoted
from backtrail.trace.paths import leaves
from backtrail.trace.records import PREVIEW_CHARS
from backtrail.trace.summary import QUESTION_CHARS

_CODE = re.compile(r"`([^`]+)`")
_RECORDS = re.compile(r'[\[\s]*\{\s*"')
_HALF_AN_ESCAPE = re.compile(r"(?<!\\)((?:\\\\)*)\\(?:u[0-9a-f]{0,3})?$")
_DEEPEST = 8
_NOTHING = Markup()


class Highlight(NamedTuple):
    """Says how to mark one argument, or one figure in an answer."""

    wrong: bool = False
    about: str = ""  # where it came from
    href: str | None = None


Marks = Mapping[str, Highlight]


def text(stored: object) -> Markup:
    """Escape text, and set its pseudonyms apart from the words around them."""
    return _replaced(PSEUDONYM, str(stored), _pseudonym, escape)


def prose(message: str) -> Markup:
    """Format one of our own messages, with its commands between backticks as code."""
    return _replaced(_CODE, message, lambda match: Markup("<code>{}</code>").format(match[1]), text)


def fields_in(preview: str | None) -> list[tuple[str, Any]]:
    """Return a preview's fields by path, if it is a JSON object or a list of them."""
    return list(leaves(records)) if (records := _records_in(preview)) else []


def _records_in(preview: str | None, longest: int = PREVIEW_CHARS) -> Any:
    if not (preview and _RECORDS.match(preview)):
        return None
    parsed = _as_far_as_it_goes(preview) if is_cut(preview, longest) else parse_embedded_json(preview)
    return parsed if type(parsed) in (dict, list) else None


def is_cut(preview: str, longest: int = PREVIEW_CHARS) -> bool:
    return len(preview) >= longest and type(parse_embedded_json(preview)) is str


def _as_far_as_it_goes(cut: str) -> Any:
    """Parse JSON that was cut off, or return None if it is not JSON."""
    built, depth = ijson.ObjectBuilder(), 0
    # A number may have lost digits, so it goes, as does half an escape. A string says that it was cut.
    closed = _HALF_AN_ESCAPE.sub(r"\1", cut.rstrip("0123456789.-")) + '…"'
    with suppress(ijson.JSONError, ValueError):
        for event, value in ijson.basic_parse(closed.encode(), use_float=True):
            built.event(event, value)
            depth += event.startswith("start_") - event.startswith("end_")
    return built.value if depth else None


def brief(preview: str | None, marks: Marks | None = None) -> Markup:
    """Format a value on one line: an object as `name=value` pairs, and anything else as it is."""
    if records := _records_in(preview):
        return _spelt_out(records, marks or {})
    return figures(preview or "", marks or {}) if preview != "{}" else _NOTHING


def question(start: str) -> Markup:
    """Format the start of a run's input. If its only argument is a sentence, show just that."""
    if not (records := _records_in(start, QUESTION_CHARS)):
        return brief(f"{start}…" if len(start) == QUESTION_CHARS else start)
    first, *others = (value for _, value in leaves(records))
    return text(first) if not others and type(first) is str and " " in first else _spelt_out(records, {})


def _spelt_out(value: Any, marks: Marks, path: str = "", label: Markup = _NOTHING, depth: int = 0) -> Markup:
    """Format a value as in `order=7 items=[{name=tea count=2}]`, with marks by path."""
    if not (value and type(value) in (dict, list) and depth < _DEEPEST):
        mark = marks.get(path)
        field = Markup('<span class="field">{}{}</span>').format(label, linked(text(quoted(value)), mark))
        return _flagged(field, mark)
    if type(value) is list:
        items = (_spelt_out(item, marks, f"{path}[{at}]", depth=depth + 1) for at, item in enumerate(value))
        return label + _faint("[") + _faint(", ").join(items) + _faint("]")
    pairs = Markup(" ").join(
        _spelt_out(part, marks, f"{path}.{name}" if path else name, _faint(f"{name}="), depth + 1)
        for name, part in value.items()
    )
    return label + _faint("{") + pairs + _faint("}") if depth else pairs


def _faint(syntax: str) -> Markup:
    return Markup('<span class="key">{}</span>').format(text(syntax))


def figures(said: str, marks: Marks) -> Markup:
    """Format an answer, with each figure linked to its source."""
    if not (known := sorted(filter(None, marks), key=len, reverse=True)):
        return text(said)
    # A pseudonym comes first, so that no figure is found among its digits.
    pattern = rf"{PSEUDONYM.pattern}|(?<!\w)(?<!\d[.,:])(?:{'|'.join(map(re.escape, known))})(?!\w|[.,:]\d)"

    def marked(match: re.Match[str]) -> Markup:
        mark = marks.get(match[0])
        return _flagged(linked(text(match[0]), mark), mark)

    return _replaced(re.compile(pattern), said, marked, escape)


def linked(shown: Markup, mark: Highlight | None) -> Markup:
    if mark and mark.href:
        return Markup('<a class="source" href="{}" title="{}">{}</a>').format(mark.href, mark.about, shown)
    return Markup('<span title="{}">{}</span>').format(mark.about, shown) if mark and mark.about else shown


def _flagged(shown: Markup, mark: Highlight | None) -> Markup:
    return Markup("<mark>{}</mark>").format(shown) if mark and mark.wrong else shown


def _pseudonym(match: re.Match[str]) -> Markup:
    return Markup('<span class="pseudonym">{}</span>').format(match[0])


def _replaced(
    pattern: re.Pattern[str],
    whole: str,
    found: Callable[[re.Match[str]], Markup],
    between: Callable[[str], Markup],
) -> Markup:
    parts, end = [], 0
    for match in pattern.finditer(whole):
        parts += [between(whole[end : match.start()]), found(match)]
        end = match.end()
    return _NOTHING.join([*parts, between(whole[end:])])
