"""Scans a value that is too large for the vault. Only its preview is stored, so only its start is masked.

Scanning all of it at once would take up to thirty times its size in memory.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import structs

from backtrail.privacy.known_values import MOST_PATTERNS
from backtrail.privacy.masker import Masker, Scan
from backtrail.trace.raw import Snapshot
from backtrail.trace.values import encode

_HEAD_CHARS = 2**17  # far more than a preview, so that the cut never shows half of a personal value
_FIELD_CHARS = 2**10
_MAX_FIELDS = 200
_PIECE_BYTES = 2**20
_LINE_BYTES = 4096
_LINE_BREAK = b"\\n"


def scan_head(masker: Masker, value: Any, snapshot: Snapshot, keys: tuple[str, ...]) -> Scan:
    """Return the scan of the value's start, with the private values of the rest to be learnt."""
    scan = masker.scan(encode(_head(value, _HEAD_CHARS)), keys)
    patterns = dict(scan.patterns)
    for piece in _pieces(snapshot):
        if len(patterns) < MOST_PATTERNS:
            patterns |= masker.scan(piece, keys).patterns
    return structs.replace(scan, patterns=patterns)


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


def _pieces(snapshot: Snapshot) -> Iterator[bytes]:
    """Cut the text between lines, items or words. Each piece repeats the first lines: a table's header."""
    header = snapshot[: max(snapshot.rfind(_LINE_BREAK, 0, _LINE_BYTES), 0)]
    start = 0
    while start < len(snapshot):
        end = start + _PIECE_BYTES
        cuts = (snapshot.find(mark, end, end + _LINE_BYTES) for mark in (_LINE_BREAK, b"{", b",", b" "))
        end = next((cut for cut in cuts if cut >= 0), end)
        piece = (header if start else b"") + snapshot[start:end]
        yield piece.decode(errors="ignore").encode()  # a cut may have split a character
        start = end
