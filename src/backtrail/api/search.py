"""Turns the words of a search into filters, one for each thing that a run must hold."""

import re
from collections.abc import Iterator
from itertools import groupby
from urllib.parse import unquote

from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.normalized_text import quoted
from backtrail.store.query import SearchFilter
from backtrail.store.words import query_words
from backtrail.workspace import Workspace

_ADDRESS = r"\w[\w.+%'=&#-]*@[\w-]+(?:\.[\w-]+)*"
_MAILTO = re.compile(r"""mailto:([^\s?<>()\[\]"]+)(?:\?[^\s<>()\[\]"]*)?""", re.IGNORECASE)
_WRAPPED_ADDRESS = re.compile(rf"""([<(\[]\s*)?["'“‘`]*({_ADDRESS})["'”’`>)\],;.]*""")
_QUOTED_NAME = re.compile(r"""(?:"[^"]*"|“[^”]*”|'[^']*')\s*$""")
_HEADER = re.compile(r"\b(?:from|to|cc|bcc|reply-to|e-?mail):\s*$", re.IGNORECASE)
_NAME_PARTICLES = frozenset(
    ("al", "bin", "da", "de", "del", "der", "di", "dos", "du", "la", "le", "van", "von")
)
_EXACT = re.compile(rf"({_ADDRESS}|<?\b[a-z]\w*:[0-9a-f]{{10}}\b>?)")  # an address or a pseudonym
_RUN = re.compile(r"(?:\S+-\d{4}-\d\d-\d\d-)?([0-9a-f]{6,32})").fullmatch
_PUNCTUATION = "\"'“”‘’`,;.:!?()[]{}#"


def search_filters(workspace: Workspace, text: str) -> list[SearchFilter]:
    """Return a filter for each part of the text. The whole text, read as one value, satisfies them all."""
    text = bare_addresses(text)
    parts = [part for part in _parts(workspace, text) if query_words(part)] or [text]
    whole = workspace.handles(text)
    return [_filter(workspace, part, whole) for part in dict.fromkeys(parts)]


def excluding(workspace: Workspace, text: str) -> SearchFilter:
    """Return the filter for runs that do not hold this word or value."""
    return _filter(workspace, bare_addresses(text), [], negated=True)


def bare_addresses(text: str) -> str:
    """Remove what people paste around an email address: `mailto:`, quotes, a header and the owner's name."""
    text, kept, place = _MAILTO.sub(lambda link: unquote(link[1]), text), [], 0
    for found in _WRAPPED_ADDRESS.finditer(text):
        before = text[place : found.start()]
        kept += [_HEADER.sub("", _without_name(before, found[2]) if found[1] else before), found[2]]
        place = found.end()
    return " ".join(filter(None, map(str.strip, (*kept, text[place:]))))


def _without_name(text: str, address: str) -> str:
    if name := _QUOTED_NAME.search(text):
        return text[: name.start()]

    def is_name(word: str) -> bool:
        letters = word.strip(_PUNCTUATION)
        if any(map(str.isdigit, word)) or word.endswith(":"):
            return False
        return not letters.islower() or letters in _NAME_PARTICLES or letters in address.split("@")[0].lower()

    words = text.split()
    while words and is_name(words[-1]):
        words.pop()
    return " ".join(words)


def _parts(workspace: Workspace, text: str) -> Iterator[str]:
    """Yield each personal value and record number by itself, and plain words together: they may be a name."""
    masker = workspace.masker
    for place, stretch in enumerate(_EXACT.split(text)):
        if place % 2:
            yield stretch
            continue
        for value in masker.found(masker.scan(quoted(stretch)), KnownValues()):
            stretch = stretch.replace(value.text, "\0", 1)
            yield value.text
        for rest in stretch.split("\0"):
            for plain, group in groupby(rest.split(), _is_plain):
                words = list(group)
                yield from [" ".join(words)] if plain else words


def _is_plain(word: str) -> bool:
    return not (word.isupper() or any(map(str.isdigit, word)))


def _filter(workspace: Workspace, part: str, more: list[str], *, negated: bool = False) -> SearchFilter:
    value = part.strip(_PUNCTUATION)
    handles = dict.fromkeys([*workspace.handles(value, records=True), *more])
    run = _RUN(value.lower())
    return SearchFilter(part, tuple(handles), run[1] if run else None, negated)
