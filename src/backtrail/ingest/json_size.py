"""Measures JSON text without decoding it, because a few megabytes of text can decode to gigabytes."""

import re

MAX_DECODED = 160 * 2**20
"""The most memory, in bytes, that one imported record may take once it is decoded."""

MAX_TEXT = 32 * 2**20
"""The most bytes in one span, or in one string of a conversation."""

TOO_LARGE = f"it would take over {MAX_DECODED >> 20} MB of memory once decoded. Split it into smaller records"
STRING = rb'"[^"\\\n]*+(?>\\.[^"\\\n]*+)*+"'

_HUGE_TEXT = 16 * 2**20  # from which its copies count
_VALUE_BYTES = 64
_OBJECT_BYTES = 128  # in addition to its values
_CHUNK = re.compile(rb"(?s).{0,1048576}+(?>(?<=\\).)*+")  # never ends inside an escape
_STRINGS = re.compile(STRING)
_EMOJI = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")
_BEYOND_LATIN_1 = re.compile(rb"[\xc4-\xef]|\\u(?!00)")


def count_outside_strings(text: bytes, marks: bytes) -> list[int]:
    """Count each of the given punctuation marks, except where it is part of a string."""
    counts, in_string = [0] * len(marks), False
    for chunk in _CHUNK.finditer(text):
        pieces = chunk[0].replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
        outside = b"".join(pieces[in_string::2])
        counts = [count + outside.count(mark) for count, mark in zip(counts, marks, strict=True)]
        in_string ^= len(pieces) % 2 == 0
    return counts


def decoded_size(text: bytes) -> int:
    """Estimate the bytes of memory that this JSON takes once decoded."""
    commas, arrays, objects = count_outside_strings(text, b",[{")
    size = len(text) + _VALUE_BYTES * (commas + arrays) + _OBJECT_BYTES * objects
    if size <= MAX_DECODED and (len(text) > _HUGE_TEXT or not text.isascii() or b"\\u" in text):
        for start, end in map(re.Match.span, _STRINGS.finditer(text)):
            size += int((end - start) * (_character_bytes(text, start, end) - 1))
    return size


def size_problem(text: bytes) -> str | None:
    """Return why this JSON is too large to decode at once, or None if it is not."""
    if len(text) * (_VALUE_BYTES + _OBJECT_BYTES) // 2 < MAX_DECODED:  # not even if it were all `{}`
        return None
    if decoded_size(text) > MAX_DECODED:
        return TOO_LARGE
    if len(text) > MAX_TEXT and any(
        found.end() - found.start() > MAX_TEXT for found in _STRINGS.finditer(text)
    ):
        return f"it has a single text of over {MAX_TEXT >> 20} MB. Shorten that text"
    return None


def _character_bytes(text: bytes, start: int, end: int) -> float:
    """Return what each character counts for. Python makes them all as wide as the string's widest."""
    if _EMOJI.search(text, start, end):
        return 10  # four, and more for the copies that masking makes
    if _BEYOND_LATIN_1.search(text, start, end):
        return 2
    return 1.5 if end - start > _HUGE_TEXT else 1
