"""Encodes values as JSON, in the one form that hashes, the vault and replay share."""

import math
from typing import Any

import msgspec

from backtrail.errors import raise_if_from_signal
from backtrail.trace.aliases import with_field_names
from backtrail.trace.conversion import ITEM_BYTES, MAX_DEPTH, SCALARS, Converter, OverBudget, printable

__all__ = [
    "MAX_BYTES", "MAX_DEPTH", "TEXT_BYTES", "CutSnapshot", "as_dict", "canonical", "decode", "encode",
    "objects", "printable", "readable_bytes", "snapshot", "split_list",
]  # fmt: skip

TEXT_BYTES = "utf8_bytes"
MAX_BYTES = 32 * 2**20  # as much as a model's provider accepts in one request
_CUT_BYTES = 256 * 2**10

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_encode_sorted = msgspec.json.Encoder(order="deterministic").encode


class CutSnapshot(bytes):
    """Holds the beginning of a value that was past its budget. It is valid JSON, and marks each cut."""

    size: int  # of the whole value, at least


def snapshot(value: Any, *, budget: float = math.inf, named: list[Any] | None = None) -> tuple[bytes, bool]:
    """Return the value as JSON, and whether any part had to be described or cut.

    An agent's value needs a `budget`, in bytes, which also bounds the time that this takes. A named
    tuple becomes a list, and is added to `named` as an object. So is a value with aliases, under the names
    of its fields.
    """
    try:
        kind = type(value)
        if kind is str:
            if len(value) < budget:
                return encode(value), False
        elif _room_left(value if kind is dict or kind is list else (value,), budget, 0) >= 0:
            return encode(value), False
    except OverBudget:
        return _cut(value), True
    except Exception as error:  # a lone surrogate, a key that is not text, or a change by another thread
        raise_if_from_signal(error)
    try:
        converter = Converter(budget)
        plain = converter.convert(readable_bytes(value) if type(value) is bytes else value)
        if named is not None:
            named += converter.named
            if converter.renamed:
                named.append(with_field_names(plain, converter.renamed))
        return encode(plain), converter.lossy
    except OverBudget:
        return _cut(value), True
    except Exception as error:
        raise_if_from_signal(error)
        return encode(f"<{type(value).__name__}>"), True


def full_snapshot(value: Any, usual: bytes, budget: float) -> bytes | None:
    """Return a snapshot with the attributes of ordinary objects, or None if some part cannot be read.

    `usual` is the value's own snapshot, which has all of plain data unless it was cut.
    """
    if isinstance(usual, CutSnapshot):
        return None
    try:
        if type(value) in (str, bytes) or _room_left((value,), budget, 0) >= 0:
            return usual
        converter = Converter(budget, attributes=True)
        data = encode(converter.convert(value))
    except Exception as error:
        raise_if_from_signal(error)
        return None
    return None if converter.has_unread else data


def _room_left(items: Any, room: float, depth: int) -> float:
    """Return what is left of the budget after plain data, or -1 if there is anything else in it."""
    room -= len(items) * ITEM_BYTES
    if room < 0:
        raise OverBudget
    for item in items.values() if type(items) is dict else items:
        kind = type(item)
        if kind is str:
            room -= len(item)
        elif kind is dict or kind is list or kind is tuple:
            if depth >= MAX_DEPTH or (room := _room_left(item, room, depth + 1)) < 0:
                return -1
        elif kind is float:
            if item - item:  # NaN or infinity, which JSON would turn into null
                return -1
        elif kind not in SCALARS:
            return -1
    if room < 0:
        raise OverBudget
    return room


def _cut(value: Any) -> CutSnapshot:
    converter = Converter(_CUT_BYTES, cut=True)
    data = CutSnapshot(encode(converter.convert(value)))
    data.size = len(value) + 2 if type(value) is str else len(data) + converter.omitted
    return data


def readable_bytes(value: bytes) -> Any:
    """Return bytes that are text as text, because as base64 they would pass the masking unseen."""
    try:
        return {TEXT_BYTES: value.decode()} if len(value) < MAX_BYTES else value
    except UnicodeDecodeError:
        return value


def split_list(data: bytes | memoryview) -> list[bytes]:
    """Return the JSON of each item of a JSON list."""
    return list(map(bytes, _decode_items(data)))


def canonical(value: Any) -> bytes:
    """Encode a decoded value in the form that is hashed, where key order and spacing do not count."""
    return _encode_sorted(value)


def as_dict(value: Any) -> dict[str, Any]:
    """Return the value if it is a JSON object, and otherwise an empty one."""
    return value if type(value) is dict else {}


def objects(value: Any) -> list[dict[str, Any]]:
    """Return the JSON objects in a list. Any other value holds none."""
    return [item for item in value if type(item) is dict] if type(value) is list else []
