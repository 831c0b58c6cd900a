"""One pass over a text finds every detector's triggers; the detectors then look closer."""

import re
import string
from collections.abc import Iterator
from functools import lru_cache

from backtrail.privacy.detect import credentials, keyed, name_cues, names, numbers, streets, tracebacks
from backtrail.privacy.detect.labels import Labels
from backtrail.privacy.detect.match import Detect, Match
from backtrail.privacy.literals import Literals
from backtrail.privacy.normalized_text import NormalizedText

DETECTORS = [
    *credentials.DETECTORS,
    *numbers.DETECTORS,
    *streets.DETECTORS,
    *name_cues.DETECTORS,
    *tracebacks.DETECTORS,
]

_MARKS = (string.punctuation + string.whitespace).replace("@", "").replace("+", "")
_AS_TRIGGER = bytes.maketrans(
    (string.ascii_uppercase + string.digits + _MARKS).encode(),
    (string.ascii_lowercase + "0" * 10 + " " * len(_MARKS)).encode(),
)
_BETWEEN_QUOTES = re.compile(r'(?:[^"\\]++|\\++(?!"))++')


class Scanner:
    def __init__(self, keys: tuple[str, ...], allow_keys: tuple[str, ...]) -> None:
        by_trigger: dict[str, list[Detect]] = {}
        for detector in (*DETECTORS, *keyed.detectors(Labels(keys, allow_keys))):
            for trigger in detector.triggers:
                by_trigger.setdefault(trigger, []).append(detector.detect)
        self._triggers = Literals([trigger.encode("latin-1") for trigger in by_trigger], lasting=True)
        # The searched text has a space in front, and a trigger's own outer spaces are no part of it.
        self._rows = [
            (len(trigger) - len(trigger.lstrip()) - 1, len(trigger.rstrip()) - len(trigger) - 1, detects)
            for trigger, detects in by_trigger.items()
        ]

    def find(self, view: NormalizedText) -> list[Match]:
        findings = names.capitalised_names(view)
        rows, text = self._rows, f" {view.plain} ".encode("latin-1").translate(_AS_TRIGGER)
        for index, start, end in self._triggers.find(text):
            to_start, to_end, detects = rows[index]
            for detect in detects:
                findings += detect(view, start + to_start, end + to_end)
        return findings


scanner_for = lru_cache(maxsize=256)(Scanner)


def matches_of(patterns: dict[str, re.Pattern[str]], view: NormalizedText) -> Iterator[Match]:
    """A user's patterns see one string at a time, so that ^, $ and .* mean what their author meant."""
    for piece in _BETWEEN_QUOTES.finditer(view.text):
        for kind, pattern in patterns.items():
            for found in pattern.finditer(piece[0]):
                if found[0].strip(" \n\x01,:[]{}"):
                    yield Match(piece.start() + found.start(), piece.start() + found.end(), kind, True)
