"""Cuts results to fit an assistant's context, and marks whatever is left out."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec

MAX_BYTES = 24_000
_CUTS = ((200, 2000), (50, 600), (30, 200), (10, 200), (5, 80), (2, 40))  # items in a list, characters
_MOST_FIELDS = 50  # more than any record has, so only tags, notes and counts by name lose keys


def fitted(answer: Any, room: int = MAX_BYTES) -> Any:
    """Return plain data without empty fields, cut no more than it must be to fit."""
    plain = msgspec.to_builtins(answer)
    cuts = (_cut(plain, items, characters) for items, characters in _CUTS)
    return next((cut for cut in cuts if size(cut) <= room), "… too large to show")


def page(items: Sequence[Any], room: int) -> Iterator[Any]:
    """Yield as many items as fit. Each is cut so that one large item cannot fill the page."""
    largest = room // 4
    for item in items:
        cut = fitted(item, largest)
        if (room := room - size(cut) - 1) < 0:
            return
        yield cut


def size(plain: Any) -> int:
    return len(msgspec.json.encode(plain))


def _cut(value: Any, items: int, characters: int) -> Any:
    if isinstance(value, str):
        return value if len(value) <= characters else f"{value[:characters]}…"
    if isinstance(value, list | tuple):
        rest = [f"… {len(value) - items} more"] if len(value) > items else []
        return [_cut(item, items, characters) for item in value[:items]] + rest
    if isinstance(value, dict):
        filled = {key: part for key, part in value.items() if part not in (None, [], {})}
        most = max(items, _MOST_FIELDS)
        kept = {key[:200]: _cut(part, items, characters) for key, part in islice(filled.items(), most)}
        return kept | ({"…": f"{len(filled) - most} more"} if len(filled) > most else {})
    return value
