"""Stored text as HTML. Only here is anything marked safe, and every stored character is escaped first."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from markupsafe import Markup, escape

from backtrail.analysis.wording import quoted
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.trace.messages import unquoted
from backtrail.trace.paths import leaves

_CODE = re.compile(r"`([^`]+)`")
_NOTHING = Markup()


class Mark(NamedTuple):
    """What is known of one argument, or of one figure in an answer."""

    wrong: bool = False
    about: str = ""  # where it came from
    href: str | None = None


Marks = Mapping[str, Mark]


def text(stored: object) -> Markup:
    """With pseudonyms set apart from the words around them."""
    return _replaced(PSEUDONYM, str(stored), _pseudonym, escape)


def prose(message: str) -> Markup:
    """One of our own messages, which has commands between backticks."""
    return _replaced(_CODE, message, lambda match: Markup("<code>{}</code>").format(match[1]), text)


def fields_in(preview: str | None) -> list[tuple[str, Any]]:
    """By path. None for a preview that is no whole JSON object."""
    parsed = unquoted(preview)
    return list(leaves(parsed)) if type(parsed) is dict and parsed else []


def brief(preview: str | None, marks: Marks | None = None) -> Markup:
    """On one line: an object as `name=value` pairs, anything else as it is."""
    if not (fields := fields_in(preview)):
        return figures(preview or "", marks or {}) if preview != "{}" else _NOTHING
    pairs, last_parent = [], None
    for path, value in fields:
        parent, dot, name = path.rpartition(".")
        shown = dot + name if parent == last_parent else path
        mark, last_parent = marks.get(path) if marks else None, parent
        pair = Markup('<span class="key">{}=</span>{}').format(text(shown), linked(text(quoted(value)), mark))
        pairs.append(_flagged(pair, mark))
    return Markup(" ").join(pairs)


def figures(said: str, marks: Marks) -> Markup:
    """An answer, with each figure linked to its source."""
    if not (known := sorted(filter(None, marks), key=len, reverse=True)):
        return text(said)
    # A pseudonym comes first, so that no figure is found among its digits.
    pattern = rf"{PSEUDONYM.pattern}|(?<!\w)(?<!\d[.,:])(?:{'|'.join(map(re.escape, known))})(?!\w|[.,:]\d)"

    def marked(match: re.Match[str]) -> Markup:
        mark = marks.get(match[0])
        return _flagged(linked(text(match[0]), mark), mark)

    return _replaced(re.compile(pattern), said, marked, escape)


def linked(shown: Markup, mark: Mark | None) -> Markup:
    if mark and mark.href:
        return Markup('<a class="source" href="{}" title="{}">{}</a>').format(mark.href, mark.about, shown)
    return Markup('<span title="{}">{}</span>').format(mark.about, shown) if mark and mark.about else shown


def _flagged(shown: Markup, mark: Mark | None) -> Markup:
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
