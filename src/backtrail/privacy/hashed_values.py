"""Finds private values in a text from their hashes alone, so that the values themselves need not be stored.

Hashing every substring would be too slow. Each hash therefore comes with the value's length and an anchor:
four bits of each of its first four characters. One pass finds the anchors, and only those places are hashed.
"""

import struct
from collections.abc import Iterator
from hashlib import blake2b

from msgspec import Struct

from backtrail.privacy.detect.match import SECRET
from backtrail.privacy.literals import Literals
from backtrail.privacy.patterns import Hit, KnownValue, Patterns
from backtrail.privacy.word_hashes import word_hashes

_ANCHOR_CHARS = 4
_HEAD_CHARS = 16  # a longer value is also hashed up to here, to recognise it where a preview cuts it
_DIGEST_BYTES = 6
_ENTRY = struct.Struct(f"<{_ANCHOR_CHARS}sI{_DIGEST_BYTES}s")  # anchor, length, digest
_FOUR_BITS = bytes(b"0123456789abcdef"[byte % 16] for byte in range(256))


class Hashes(Struct, array_like=True):
    """Known values in the form that is stored."""

    values: list[tuple[KnownValue, bytes]] = []  # the packed entries of each sort of value
    heads: list[bytes] = []
    phrases: list[int] = []  # of confidential text
    credentials: list[list[int]] = []  # the word hashes of each

    @property
    def withholds(self) -> bool:
        """Whether any of the values must be kept even out of the vault."""
        return bool(self.phrases) or any(value.kind == SECRET for value, _ in self.values)

    def has(self, pattern: bytes) -> bool:
        digest = _digest(pattern)
        return any(digest in entries for _, entries in self.values)


class HashedValues:
    def __init__(self) -> None:
        self._values: dict[bytes, KnownValue] = {}
        self._heads: set[bytes] = set()
        self._lengths: dict[bytes, tuple[int, ...]] = {}
        self.credentials: list[list[int]] = []
        self._anchors: Literals | None = None

    def __len__(self) -> int:
        return len(self._values)

    def add(self, hashes: Hashes) -> None:
        self._heads.update(hashes.heads)
        self.credentials += hashes.credentials
        for value, entries in hashes.values:
            for padded, length, digest in _ENTRY.iter_unpack(entries):
                if not self._has(digest, value):
                    self._values[digest] = value
                if length not in (lengths := self._lengths.get(anchor := padded[:length], ())):
                    self._lengths[anchor] = (*lengths, length)
        self._anchors = None

    def absorb(self, other: "HashedValues") -> None:
        self._values |= {
            digest: value for digest, value in other._values.items() if not self._has(digest, value)
        }
        for anchor, lengths in other._lengths.items():
            self._lengths[anchor] = (*{*self._lengths.get(anchor, ()), *lengths},)
        self._anchors = None

    def missing(self, patterns: Patterns) -> Hashes:
        """Return the hashes of those patterns that this set lacks."""
        entries: dict[tuple[str, str], tuple[KnownValue, list[bytes]]] = {}
        heads, credentials = [], []
        for pattern, value in patterns.items():
            digest = _digest(pattern)
            if digest in self._values and self._has(digest, value):
                continue
            if (sort := (value.kind, value.match)) not in entries:
                entries[sort] = KnownValue(value.kind, value.match), []  # its spelling is the value itself
            anchor = pattern[:_ANCHOR_CHARS].translate(_FOUR_BITS)
            entries[sort][1].append(_ENTRY.pack(anchor, len(pattern), digest))
            if len(pattern) > _HEAD_CHARS:
                heads.append(_digest(pattern[:_HEAD_CHARS]))
            if (
                value.kind == SECRET
                and value.match not in ("start", "end")
                and (words := word_hashes(pattern))
            ):
                credentials.append(words)
        values = [(value, b"".join(packed)) for value, packed in entries.values()]
        return Hashes(values, heads, credentials=credentials)

    def find(self, text: bytes) -> Iterator[Hit]:
        """Yield the known values in a text that is in the form of a pattern."""
        for start, end in self._candidates(text):
            if end <= len(text) and (value := self._values.get(_digest(text[start:end]))):
                yield text[start:end], value, start, end

    def unfinished(self, text: bytes) -> int | None:
        """Return where a known value may start that the end of the text cuts off."""
        starts = (
            start
            for start, end in self._candidates(text)
            if end > len(text) >= start + _ANCHOR_CHARS and not text[start - 1 : start].isalnum()
            if len(text) - start < _HEAD_CHARS or _digest(text[start : start + _HEAD_CHARS]) in self._heads
        )
        return min(starts, default=None)

    def _has(self, digest: bytes, value: KnownValue) -> bool:
        held = self._values.get(digest)
        return held is not None and held.rank >= value.rank

    def _candidates(self, text: bytes) -> Iterator[tuple[int, int]]:
        if self._lengths:
            anchors = self._anchors = self._anchors or Literals(list(self._lengths))
            for index, start, _ in anchors.find(text.translate(_FOUR_BITS)):
                for length in self._lengths[anchors.patterns[index]]:
                    yield start, start + length


def _digest(pattern: bytes) -> bytes:
    return blake2b(pattern, digest_size=_DIGEST_BYTES).digest()
