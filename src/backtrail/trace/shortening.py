"""Shortens masked text and JSON to a number of characters. An ellipsis marks each cut."""

import re
from itertools import islice
from typing import Any

from backtrail.trace.records import Value
from backtrail.trace.values import encode

CUT = "…"
_HALF_A_PSEUDONYM = re.compile(r"<[a-z_]+:[0-9a-f]*$")
_SHORTEST = 24  # characters that a field or an item gets, if it is shown at all
_MAX_FIELDS = 200
_MAX_KEY = 100
_MAX_DEPTH = 12
_MORE_FIELDS = len(',"…":"…"')


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else _HALF_A_PSEUDONYM.sub("", text[: most - 1]) + CUT


def shorter_preview(value: Value, room: int) -> str:
    """Return a value's preview in fewer characters. JSON stays valid."""
    data = value.data if len(value.preview) > room else None
    return shortened(value.preview, room) if data is None else encode(fitted(data, room)).decode()


def fitted(value: Any, room: int, depth: int = 0) -> Any:
    """Shorten a value that takes more than `room` characters as JSON. It keeps its type."""
    if type(value) is str:
        return _fitted_text(value, room)
    if type(value) not in (list, dict):
        return value
    if depth >= _MAX_DEPTH:
        return CUT
    return (_fitted_list if type(value) is list else _fitted_object)(value, room, depth + 1)


def _length(value: Any) -> int:
    json = encode(value)
    return len(json) if json.isascii() else len(json.decode())


def _fitted_text(text: str, room: int) -> str:
    text = text[: max(room - len('"…"'), 0)]
    while text and (excess := _length(text) + 1 - room) > 0:
        text = text[: -max(excess // 2, 1)]
    return _HALF_A_PSEUDONYM.sub("", text) + CUT


def _fitted_list(items: list[Any], room: int, depth: int) -> list[Any]:
    """Keep the first items."""
    kept: list[Any] = []
    room -= len('["…"]')
    for item in items:
        length = _length(item) + 1
        if length > room:
            if room > (2 * _SHORTEST if kept else _SHORTEST):
                kept.append(fitted(item, room - 1, depth))
            break
        kept.append(item)
        room -= length
    return kept if len(kept) == len(items) else [*kept, CUT]


def _fitted_object(fields: dict[str, Any], room: int, depth: int) -> dict[str, Any]:
    """Keep as many fields as fit. Short values stay whole, and long ones share the rest of the room."""
    kept, lengths = {}, {}
    room -= 1 + _MORE_FIELDS
    reserved = 0
    for key, value in islice(fields.items(), _MAX_FIELDS):
        key, length = shortened(key, _MAX_KEY), _length(value)
        label = _length(key) + len(":,")
        if reserved + min(length, _SHORTEST) + label > room:
            break
        kept[key], lengths[key] = value, length
        room -= label
        reserved += min(length, _SHORTEST)
    left = len(kept)
    for key in sorted(lengths, key=lengths.__getitem__):
        share = max(room // left, _SHORTEST)
        if lengths[key] > share:
            kept[key] = fitted(kept[key], share, depth)
        room -= min(lengths[key], share)
        left -= 1
    return kept if len(kept) == len(fields) else kept | {CUT: CUT}
