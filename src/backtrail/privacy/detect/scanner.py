"""Runs all detectors on a text. One pass finds their triggers, and each detector then looks closer."""

import re
import string
from collections.abc import Iterator
from functools import lru_cache

from backtrail.privacy.detect import (
    commands,
    credentials,
    emails,
    ip_addresses,
    keyed,
    lower_case_names,
    name_cues,
    names,
    numbers,
    streets,
    tracebacks,
)
from backtrail.privacy.detect.labels import Labels
from backtrail.privacy.detect.match import Detect, Match
from backtrail.privacy.literals import Literals
from backtrail.privacy.normalized_text import NormalizedText

DETECTORS = [
    *emails.DETECTORS,
    *credentials.DETECTORS,
    *commands.DETECTORS,
    *numbers.DETECTORS,
    *streets.DETECTORS,
    *name_cues.DETECTORS,
    *tracebacks.DETECTORS,
]

_MARKS = string.punctuation + string.whitespace
# A plus sign, an @ and a script without capitals end a word, but a few triggers must also see them.
_SPECIAL = "+@" + "".join(map(chr, range(128, 256)))
_BETWEEN_QUOTES = re.compile(r'(?>[^"\\]++|\\++(?!"))++')


class _Triggers:
    """Finds triggers in a text that is in lower case, with 0 for each digit and a space for each mark."""

    def __init__(self, detects: dict[str, list[Detect]], marks: set[str]) -> None:
        self._table = bytes.maketrans(
            (string.ascii_uppercase + string.digits + "".join(marks)).encode("latin-1"),
            (string.ascii_lowercase + "0" * 10 + " " * len(marks)).encode(),
        )
        self._literals = Literals([trigger.encode("latin-1") for trigger in detects], lasting=True)
        # The searched text has a space in front, and a trigger's own outer spaces are not part of it.
        self._rows = [
            (len(trigger) - len(trigger.lstrip(" ")) - 1, len(trigger.rstrip(" ")) - len(trigger) - 1, each)
            for trigger, each in detects.items()
        ]

    def detect(self, view: NormalizedText, text: bytes) -> list[Match]:
        matches: list[Match] = []
        rows = self._rows
        for index, start, end in self._literals.find(text.translate(self._table)):
            to_start, to_end, detects = rows[index]
            for detect in detects:
                matches += detect(view, start + to_start, end + to_end)
        return matches


class Scanner:
    def __init__(self, keys: tuple[str, ...], allow_keys: tuple[str, ...]) -> None:
        usual: dict[str, list[Detect]] = {}
        special: dict[str, list[Detect]] = {}
        for detector in (*DETECTORS, *keyed.detectors(Labels(keys, allow_keys))):
            for trigger in detector.triggers:
                table = usual if set(trigger).isdisjoint(_SPECIAL) else special
                table.setdefault(trigger, []).append(detector.detect)
        self._usual = _Triggers(usual, {*_MARKS, *_SPECIAL})
        self._special = _Triggers(special, set(_MARKS).difference(_SPECIAL))

    def find(self, view: NormalizedText) -> list[Match]:
        plain = view.plain
        text = f" {plain} ".encode("latin-1")
        matches = self._usual.detect(view, text)
        if "@" in plain or "+" in plain or not plain.isascii():
            matches += self._special.detect(view, text)
        found_names = names.capitalised_names(view) + lower_case_names.typed_names(plain, text)
        return found_names + matches + ip_addresses.public_addresses(plain)


scanner_for = lru_cache(maxsize=256)(Scanner)


def matches_of(patterns: dict[str, re.Pattern[str]], view: NormalizedText) -> Iterator[Match]:
    """Apply a user's patterns to one string at a time, so that ^, $ and .* mean what their author meant."""
    for piece in _BETWEEN_QUOTES.finditer(view.text):
        for kind, pattern in patterns.items():
            for found in pattern.finditer(piece[0]):
                if found[0].strip(" \n\x01,:[]{}"):
                    yield Match(piece.start() + found.start(), piece.start() + found.end(), kind, True)
