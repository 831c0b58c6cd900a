"""Scans large values within a bounded amount of memory.

A scan can take sixty times a value's size. Of a value that is too large for the vault, or has too many
personal values, only a preview is stored, so only its start is masked.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice
from typing import Any

from msgspec import structs

from backtrail.privacy.known_values import MOST_PATTERNS, KnownValues
from backtrail.privacy.masker import Masker
from backtrail.privacy.patterns import FREE_TEXT, Patterns
from backtrail.privacy.scan import Scan
from backtrail.privacy.splice import splice
from backtrail.trace.raw import Snapshot
from backtrail.trace.values import encode

MAX_MATCHES = 300_000  # personal values in one value
_ALWAYS_WHOLE = 3 * 2**20  # bytes, which can hardly hold that many
_HEAD_CHARS = 2**17  # far more than a preview, so that the cut never shows half of a personal value
_FIELD_CHARS = 2**10
_MAX_FIELDS = 200
_PIECE_BYTES = 2**20
_OVERLAP_BYTES = 2**14  # longer than a private key
_LINE_BYTES = 4096
_LINE_BREAK = b"\\n"


def has_too_many_matches(masker: Masker, snapshot: Snapshot, keys: tuple[str, ...]) -> bool:
    if len(snapshot) <= _ALWAYS_WHOLE:
        return False
    counts = (masker.count(header + piece, keys) for header, piece, _ in _pieces(snapshot))
    return any(total > MAX_MATCHES for total in accumulate(counts))


def scan_start(masker: Masker, value: Any, snapshots: Iterable[Snapshot], keys: tuple[str, ...]) -> Scan:
    """Return a scan of the value's start, with the patterns of all that the snapshots hold."""
    patterns: Patterns = {}
    for header, piece, _ in chain.from_iterable(map(_pieces, snapshots)):
        has_room = len(patterns) < MOST_PATTERNS
        found = masker.scan(header + piece, keys).patterns
        patterns |= {form: each for form, each in found.items() if has_room or each.kind in FREE_TEXT}
    scan = masker.scan(encode(_head(value, _HEAD_CHARS)), keys)
    return structs.replace(scan, patterns=patterns | scan.patterns)


def examine_in_pieces(
    masker: Masker, snapshot: Snapshot, keys: tuple[str, ...], known: KnownValues
) -> tuple[frozenset[str], bytes]:
    """Return the handles of a large value's personal data, and all of it but what must not be sealed."""
    handles: set[str] = set()
    edits: list[tuple[int, int, str]] = []
    offset = 0
    for header, piece, following in _pieces(snapshot):
        scan = masker.scan(header + piece + following, keys)
        if len(handles) < MAX_MATCHES:
            handles |= masker.mask(scan, known).handles
        shift = offset - len(header.decode())
        for start, end, pseudonym in masker.withheld(scan, known):
            if start + shift >= offset:
                edits.append((start + shift, end + shift, pseudonym))
        offset += len(piece.decode())
    return frozenset(handles), splice(snapshot.decode(), _merged(edits)).encode() if edits else snapshot


def _merged(edits: list[tuple[int, int, str]]) -> list[tuple[int, int, str]]:
    """Join the edits that overlap, since two pieces may have seen one value."""
    merged: list[tuple[int, int, str]] = []
    for start, end, text in sorted(edits):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end), merged[-1][2]
        else:
            merged.append((start, end, text))
    return merged


def _head(value: Any, room: int) -> Any:
    """Return the start of a value, of about `room` characters. An object keeps the start of each field."""
    if type(value) is str:
        return value[:room]
    if type(value) is dict:
        fields = list(islice(value.items(), _MAX_FIELDS))
        return {key[:room]: _head(inner, max(room // len(fields), _FIELD_CHARS)) for key, inner in fields}
    if type(value) is not list:
        return value
    items = []
    for item in value:
        items.append(_head(item, max(room, _FIELD_CHARS)))
        if (room := room - len(encode(items[-1]))) <= 0:
            break
    return items


def _pieces(snapshot: Snapshot) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Yield each piece between the first lines, which may be a table's header, and the text that follows."""
    header = snapshot[: max(snapshot.rfind(_LINE_BREAK, 0, _LINE_BYTES), 0)]
    start = 0
    while start < len(snapshot):
        end = _cut(snapshot, start + _PIECE_BYTES)
        following = snapshot[end : _cut(snapshot, end + _OVERLAP_BYTES)]
        yield header if start else b"", snapshot[start:end], following
        start = end


def _cut(snapshot: Snapshot, at: int) -> int:
    """Return a place soon after `at` that is between lines, items or words, or at least characters."""
    for mark in (_LINE_BREAK, b"{", b",", b" "):
        if (cut := snapshot.find(mark, at, at + _LINE_BYTES)) >= 0:
            return cut
    while b"\x80" <= snapshot[at : at + 1] < b"\xc0":
        at += 1
    return at
