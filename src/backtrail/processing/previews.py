"""Cuts masked values down to previews."""

import re
from typing import Any

from backtrail.trace.records import PREVIEW_CHARS
from backtrail.trace.values import decode, encode

_HALF_A_PSEUDONYM = re.compile(r"<[a-z_]+:[0-9a-f]*$")
_SHORTEST = 12
_MOST_FIELDS = 200
_LONGEST_KEY = 100


def preview_of(masked: bytes) -> str:
    if masked.startswith(b'"'):
        text: str = decode(masked)
        return text[:PREVIEW_CHARS]
    return masked[: PREVIEW_CHARS * 4].decode(errors="ignore")[:PREVIEW_CHARS]


def arguments_preview(masked: bytes) -> str:
    """Return a valid JSON object that has every argument, with the long ones shortened."""
    if len(masked) <= PREVIEW_CHARS or not masked.startswith(b"{"):
        return preview_of(masked)
    return encode(fitted(decode(masked), PREVIEW_CHARS)).decode()


def fitted(fields: dict[str, Any], room: int) -> dict[str, Any]:
    """Shorten an object to about `room` characters. Short values stay whole, and long ones share the rest."""
    kept = {key[:_LONGEST_KEY]: value for key, value in list(fields.items())[:_MOST_FIELDS]}
    texts = {key: encode(value).decode() for key, value in kept.items()}
    room -= 1 + sum(len(key) + len('"":,') for key in kept)
    for left, key in zip(
        range(len(kept), 0, -1), sorted(texts, key=lambda key: len(texts[key])), strict=True
    ):
        share, length = max(room // left, _SHORTEST), len(texts[key])
        if length > share and isinstance(kept[key], str | list | dict):
            kept[key] = _shortened(kept[key] if isinstance(kept[key], str) else texts[key], share)
            length = share
        room -= length
    return kept


def _shortened(text: str, room: int) -> str:
    """Shorten a text so that it takes at most `room` characters as JSON, quotes and escapes included."""
    text = text[: room - len('"…"')]
    while (excess := len(encode(text).decode()) + 1 - room) > 0:
        text = text[: -max(excess // 2, 1)]
    return _HALF_A_PSEUDONYM.sub("", text) + "…"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"
