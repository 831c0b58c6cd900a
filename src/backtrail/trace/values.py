"""The one encoding of values, for hashes, the vault and replay."""

import math
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import PurePath
from typing import Any

import msgspec

MAX_DEPTH = 100
TEXT_BYTES = "utf8_bytes"
_MAX_REPR = 2000
_FLOAT = 0xCB
_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0\xf8]")


def _native(value: Any) -> Any:
    """JSON's view of the types that come back whole when converted to their annotation."""
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json", by_alias=True, warnings=False)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, str):
        return str.__str__(value)
    for number in (int, float):
        if isinstance(value, number):
            return number(value)
    raise TypeError


encode = msgspec.json.Encoder(enc_hook=_native).encode
decode = msgspec.json.Decoder().decode
_pack_plain = msgspec.msgpack.Encoder(enc_hook=lambda foreign: None).encode
_encode_sorted = msgspec.json.Encoder(order="deterministic").encode


def snapshot(value: Any, numeric: bool = True) -> tuple[bytes, bool]:
    """The value as it is now, and whether a part of it needed a stand-in. Never raises.

    A model's messages are not `numeric`: they are full of nulls, and not worth searching for a NaN.
    """
    try:
        data = encode(readable_bytes(value) if type(value) is bytes else value)
        if not numeric or not _may_hold_nan(value, data):
            return data, False
    except Exception:
        data = b""
    readable = encode(_with_stand_ins(value, {}, 0))
    return readable, readable != data


def _may_hold_nan(value: Any, data: bytes) -> bool:
    """JSON turns NaN and infinity into null unasked. MessagePack keeps their bits, and is quick to search."""
    try:
        packed = b"" if type(value) is str else _pack_plain(value)
    except OverflowError:
        return b"null" in data
    return _FLOAT in packed and bool(_NOT_FINITE.search(packed))


def readable_bytes(value: bytes) -> Any:
    """Bytes that are text are recorded as text: as base64 they would pass the masking unseen."""
    try:
        return {TEXT_BYTES: value.decode()}
    except UnicodeDecodeError:
        return value


def canonical(value: Any) -> bytes:
    """A decoded value in the form that is hashed, where key order and spacing do not count."""
    return _encode_sorted(value)


def _with_stand_ins(value: Any, entered: dict[object, Any], depth: int) -> Any:
    """What leads to a cycle stays `entered`: every path through a web of objects would take for ever."""
    if id(value) in entered or depth > MAX_DEPTH:
        entered[object()] = None
        return "<cycle>" if id(value) in entered else "<nested too deep>"
    entered[id(value)] = value
    count = len(entered)
    try:
        parts = _parts(value)
        if hasattr(type(value), "ndim") and parts and (data := _plain_json(parts)):
            return msgspec.Raw(data)  # a table's cells are too many to visit one by one
        if isinstance(parts, dict):
            return {_key(key): _with_stand_ins(part, entered, depth + 1) for key, part in parts.items()}
        if isinstance(parts, list):
            return [_with_stand_ins(part, entered, depth + 1) for part in parts]
        return _leaf(value)
    except Exception:
        return f"<{type(value).__name__}>"
    finally:
        if len(entered) == count:
            del entered[id(value)]


def _plain_json(value: Any) -> bytes | None:
    try:
        data = encode(value)
    except Exception:
        return None
    return None if _may_hold_nan(value, data) else data


def _parts(value: Any) -> dict[Any, Any] | list[Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | set | frozenset | deque):
        return list(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    kind = type(value)
    if hasattr(kind, "model_dump"):
        return dict(vars(value))
    # Tables and arrays become data rather than text, so that their column names guide the masking.
    if hasattr(kind, "to_dict") and hasattr(kind, "columns"):
        return list(value.to_dict(orient="records"))
    if hasattr(kind, "tolist") and getattr(value, "ndim", 0) > 0:
        return list(value.tolist())
    return None


def _leaf(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(float(value))
    if hasattr(type(value), "tolist"):
        value = value.tolist()
    try:
        return msgspec.Raw(encode(value))
    except Exception:
        # The default repr holds an address, which would make equal calls hash differently.
        if not any("__repr__" in vars(base) for base in type(value).__mro__[:-1]) or callable(value):
            return f"<{type(value).__name__}>"
        text = printable(repr(value))
        # Cutting could leave half of a personal value, which no detector would know.
        return text if len(text) <= _MAX_REPR else f"<{type(value).__name__}, {len(text)} characters>"


def _key(key: Any) -> str:
    return printable(key if isinstance(key, str) else repr(key))


def printable(text: str) -> str:
    """With lone surrogates spelt out, since UTF-8 has no form for them."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def as_dict(value: Any) -> dict[str, Any]:
    """The value if it is an object, else an empty one."""
    return value if type(value) is dict else {}


def objects(value: Any) -> list[dict[str, Any]]:
    """The objects in a list; none in anything else."""
    return [item for item in value if type(item) is dict] if type(value) is list else []
