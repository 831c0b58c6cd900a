"""Checks that a quotation is in the recording, at the turn that it is meant to show."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import takewhile

from backtrail.explain.transcript import TranscriptEntry

_SHORTEST = 6  # letters and digits: less than that is found anywhere
_ESCAPED_SPACE = re.compile(r"\\+[nrt]")
# Thai, Chinese and Japanese have no spaces, so each of their characters counts as a word.
# A number keeps its minus sign, since "-12" says something other than "12".
_WORDS = re.compile(r"(?:(?<![\w-])-(?=\d))?[^\W\u0e00-\u0e7f\u3040-\u9fff]+(?:[.,]\d+)*|\w").findall


def find_quotation(entries: Sequence[TranscriptEntry], turn: int, quote: str) -> TranscriptEntry | None:
    """Return the turn's entry to blame, if the turn or what it had just read holds the quotation."""
    places = [place for place, entry in enumerate(entries) if entry.turn == turn]
    pieces = [piece for piece in map(_comparable, re.split(r"\.\.\.|…", quote)) if piece.strip()]
    if not places or max((len(piece.replace(" ", "")) for piece in pieces), default=0) < _SHORTEST:
        return None
    own = [entries[place] for place in places]
    if found := next((entry for entry in own if _holds(entry, pieces)), None):
        return found
    read = takewhile(lambda entry: entry.turn in (None, turn - 1), reversed(entries[: places[0]]))
    if any(entry.role in ("user", "tool reply") and _holds(entry, pieces) for entry in read):
        return own[0]
    return None


def _holds(entry: TranscriptEntry, pieces: list[str]) -> bool:
    name = entry.span.name if entry.role == "tool call" else ""
    rest = _comparable(f"{name} {entry.text}")
    for piece in pieces:
        _, found, rest = rest.partition(piece)
        if not found:
            return False
        rest = f" {rest}"
    return True


def _comparable(text: str) -> str:
    """Keep only the words, since a model changes spacing, quotation marks and escapes as it copies.

    The spaces at both ends make whole words match: "refunded 12" is not in "refunded 120".
    """
    plain = unicodedata.normalize("NFKC", _ESCAPED_SPACE.sub(" ", text)).replace("\N{MINUS SIGN}", "-")
    return f" {' '.join(_WORDS(plain.casefold()))} "
