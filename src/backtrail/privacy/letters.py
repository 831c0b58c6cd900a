"""Reduces a text to its letters and digits, so that a value is found however its punctuation is escaped."""

import re
from bisect import bisect_right
from functools import cached_property
from itertools import accumulate, islice

# Pseudonyms and caseless scripts count as letters.
_LETTER = re.compile(rb"[a-z0-9\x01\x80-\xff]")
_OTHERS = bytes(byte for byte in range(256) if not _LETTER.match(bytes([byte])))
_BLOCK = 128


class Letters:
    """The letters and digits of a text that is in the form of a pattern."""

    def __init__(self, whole: bytes) -> None:
        self._whole = whole
        self.text = whole.translate(None, _OTHERS)

    def in_whole(self, start: int, end: int) -> tuple[int, int]:
        """Return where a range of the letters is in the whole text."""
        return self._position(start), self._position(end - 1) + 1

    def _position(self, letter: int) -> int:
        block = bisect_right(self._letters_before, letter) - 1
        letters = _LETTER.finditer(self._whole, block * _BLOCK)
        return next(islice(letters, letter - self._letters_before[block], None)).start()

    @cached_property
    def _letters_before(self) -> list[int]:
        """How many letters come before each block. A list for each word would take ten times the text."""
        blocks = (self._whole[at : at + _BLOCK] for at in range(0, len(self._whole), _BLOCK))
        return [0, *accumulate(len(block.translate(None, _OTHERS)) for block in blocks)]
