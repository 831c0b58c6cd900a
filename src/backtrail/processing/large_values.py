"""Scans large values within a bounded amount of memory.

A scan can take sixty times a value's size. Of a value that is too large for the vault, or has too many
personal values, only a preview is stored, so only its start is masked.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import structs

from backtrail.privacy.known_values import MOST_PATTERNS
from backtrail.privacy.masker import Masker, Scan
from backtrail.privacy.patterns import Patterns
from backtrail.processing.vault import VAULT_LIMIT
from backtrail.trace.raw import Snapshot
from backtrail.trace.values import encode

MAX_MATCHES = 300_000  # personal values in one value
_ALWAYS_WHOLE = 3 * 2**20  # bytes, which can hardly hold that many
_HEAD_CHARS = 2**17  # far more than a preview, so that the cut never shows half of a personal value
_FIELD_CHARS = 2**10
_MAX_FIELDS = 200
_PIECE_BYTES = 2**20
_LINE_BYTES = 4096
_LINE_BREAK = b"\\n"


def scan_value(masker: Masker, value: Any, snapshot: Snapshot, keys: tuple[str, ...]) -> tuple[Scan, bool]:
    """Return the value's scan, and whether it covers only the start. The rest is then only learnt from."""
    if len(snapshot) <= _ALWAYS_WHOLE:
        return masker.scan(snapshot, keys), False
    patterns: Patterns = {}
    matches = 0
    for piece in _pieces(snapshot):
        scan = masker.scan(piece, keys)
        matches += len(scan.matches)
        if len(patterns) < MOST_PATTERNS:
            patterns |= scan.patterns
    if len(snapshot) <= VAULT_LIMIT and matches <= MAX_MATCHES:
        return masker.scan(snapshot, keys), False
    scan = masker.scan(encode(_head(value, _HEAD_CHARS)), keys)
    return structs.replace(scan, patterns=patterns | scan.patterns), True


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
