"""Finds record numbers, such as order and booking ids, so that search can reach them past a preview's end.

They are indexed by keyed hash, because the text that they stand in is readable only in the vault.
"""

import re
import string
from functools import lru_cache
from itertools import chain, filterfalse

HASH_DIGITS = 12

_KEPT = (string.ascii_letters + string.digits + "-_.").encode()
_OTHERS_TO_SPACES = bytes(byte if byte in _KEPT else ord(" ") for byte in range(256))
# JSON's escapes, pseudonyms, and the T within a timestamp. Apart, each is found by its first byte.
_BREAKS = [
    re.compile(each) for each in (rb"\\(?:u[0-9a-fA-F]{4}|.)", rb"<\w{1,40}:[0-9a-f]{10}>", rb"T(?=\d\d:)")
]
_DATE_OR_DECIMAL = re.compile(rb"\d{4}-\d\d-\d\d|\d+\.\d+(?:[eE]-?\d+)?").fullmatch
_HAS_DIGIT = re.compile(rb"\d").search
_PARTS = re.compile(rb"[^-_.]+").findall
_PIECE = 1 << 18
_PIECES = re.compile(rb"(?s).{1,%d}+[^ ,]*+" % _PIECE).finditer
_SHORTEST, _LONGEST = 4, 100


def record_numbers(json: bytes) -> set[str]:
    """Return the words that have a digit or are all capitals, whole and in parts, in lower case."""
    found: set[str] = set()
    # A list of all the words would take many times a large text's size.
    for piece in [json] if len(json) <= _PIECE else (each[0] for each in _PIECES(json)):
        for pattern in _BREAKS:
            piece = pattern.sub(b" ", piece)
        words = piece.translate(_OTHERS_TO_SPACES).replace(b". ", b" ").split()
        tokens = {*filterfalse(bytes.isalpha, words), *filter(bytes.isupper, words)}
        are_short = max(map(len, tokens), default=0) <= _LONGEST
        found.update(chain.from_iterable(map(_in_short_token if are_short else _in_token, tokens)))
    return found


def _in_token(token: bytes) -> tuple[str, ...]:
    word = token.strip(b"-_.")
    if (word.isalpha() and not word.isupper()) or _DATE_OR_DECIMAL(word):
        return ()
    parts = filter(_is_record_number, {word, *word.split(b"."), *_PARTS(word)})
    return tuple([part.decode().lower() for part in parts])


_in_short_token = lru_cache(maxsize=8192)(_in_token)


def _is_record_number(word: bytes) -> bool:
    return _SHORTEST <= len(word) <= _LONGEST and bool(word.isupper() or _HAS_DIGIT(word))
