"""Reduces a text to its letters and digits, so that a value is found however its punctuation is escaped."""

import re
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

# Pseudonyms and caseless scripts count as letters.
_LETTERS = re.compile(rb"[a-z0-9\x01\x80-\xff]+")
_OTHERS = bytes(byte for byte in range(256) if not _LETTERS.match(bytes([byte])))


class Letters:
    """The letters and digits of a text that is in the form of a pattern."""

    def __init__(self, whole: bytes) -> None:
        self._whole = whole
        self.text = whole.translate(None, _OTHERS)

    def in_whole(self, start: int, end: int) -> tuple[int, int]:
        """Return where a range of the letters is in the whole text."""
        return self._position(start), self._position(end - 1) + 1

    def _position(self, letter: int) -> int:
        starts, letters_before = self._words
        word = bisect_right(letters_before, letter) - 1
        return starts[word] + letter - letters_before[word]

    @cached_property
    def _words(self) -> tuple[list[int], list[int]]:
        spans = [word.span() for word in _LETTERS.finditer(self._whole)]
        return [start for start, _ in spans], [0, *accumulate(end - start for start, end in spans)]
