"""Finds known values that quoting, a line wrap, a chunk's end or base64 hides from a plain search."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator

from backtrail.privacy.canonical import spelling
from backtrail.privacy.confidential import CONFIDENTIAL
from backtrail.privacy.detect.match import SECRET, Match
from backtrail.privacy.normalized_text import NormalizedText, quoted

Find = Callable[[str], list[Match]]

_BETWEEN_PIECES = r'"(?:, ?|\}, ?\{\\*+"\w++\\*+": ?)\\*+"(?![^"]*+" ?:)'  # the strings of a list
# What a line wrap, a list or a quoting rule puts inside a value. Each case starts with a literal, for speed.
_SEAM = re.compile(
    "|".join(
        (
            _BETWEEN_PIECES,
            rf"\\(?<!\\\\)\\*+(?:{_BETWEEN_PIECES}"
            r'|"(?=\\++")'  # the first of CSV's doubled quotes
            r"|(?=[ !#-/:-@\[\]-`{-~]))",  # before punctuation, in Markdown or a shell
            r" \s++",
            r"""'(?:['"\\]|(?<="),){0,80}'""",  # an apostrophe in SQL or a shell
        )
    )
)
_KEPT = " '"  # the first character of such a seam belongs to the value


def across_seams(view: NormalizedText, find: Find) -> Iterator[Match]:
    """Yield the known values that run over a seam. One that runs over several strings has a match in each."""
    parts: list[str] = []
    joins: list[int] = []  # where the seams were, in the text without them
    removed = [0]  # how many characters are gone, up to each of those
    done = 0
    for seam in _SEAM.finditer(view.plain):
        start, end = seam.start() + (seam[0][0] in _KEPT), seam.end()
        parts.append(view.plain[done:start])
        joins.append(start - removed[-1])
        removed.append(removed[-1] + end - start)
        done = end
    closed = "".join([*parts, view.plain[done:]])
    for match in find(closed) if joins else ():
        before, within = bisect_right(joins, match.start), bisect_left(joins, match.end)
        if within > before:
            spelt = match.spelling or spelling(match.kind, closed[match.start : match.end])
            start, end = match.start + removed[before], match.end + removed[within]
            for seam in _SEAM.finditer(view.plain, start, end):
                if "," in seam[0]:  # the list's own quotes and keys stay
                    if start < seam.start():
                        yield Match(start, seam.start(), match.kind, spelling=spelt)
                    start = seam.end()
            yield Match(start, end, match.kind, spelling=spelt)


def in_encoded(texts: Iterable[tuple[int, int, str]], find: Find) -> Iterator[Match]:
    """Yield each base64 string that holds a known value."""
    for start, end, text in texts:
        view = NormalizedText(quoted(text))
        if matches := find(view.plain):
            yield standing_for(start, end, matches, view)


def standing_for(start: int, end: int, matches: list[Match], inner: NormalizedText) -> Match:
    """Return a match of a whole base64 string, under the pseudonym of the most private value in it."""
    worst = max(matches, key=lambda match: (match.kind == SECRET, match.kind == CONFIDENTIAL))
    spelt = worst.spelling or spelling(worst.kind, inner.text[worst.start : worst.end])
    return Match(start, end, worst.kind, by_shape=True, spelling=spelt)
