"""Converts any object of an agent's to plain data, within a budget, and without changing it.

Only containers that are known to hold their items in memory are read. Types are told by `type()` and never
by `isinstance`, which would make a lazy proxy load its target.
"""

import gc
import math
import time
from collections import ChainMap, UserDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta
from datetime import time as time_of_day
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import MappingProxyType
from typing import Any
from uuid import UUID

import msgspec

from backtrail.errors import raise_if_from_signal
from backtrail.trace.aliases import renamed_fields
from backtrail.trace.arrays import array_kind, describe_array, small_array_data
from backtrail.trace.rows import columns_of, is_expired, is_named_tuple, is_row

MAX_DEPTH = 100
ITEM_BYTES = 32  # what an item counts as beside its text, so that a budget of bytes also bounds the time
_MAX_SECONDS = 0.25
_HEAD_CHARS = 2000
_MAX_REPR = 2000
_LONGEST_PERSONAL = 200
_ATOMS = (date, time_of_day, timedelta, Decimal, UUID)
SCALARS = frozenset((int, bool, type(None), datetime, *_ATOMS))
_SEQUENCES = (list, tuple, set, frozenset, deque)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_LIST_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())))
_LAZY_METHODS = ("__iter__", "__next__", "__aiter__", "__await__", "__getitem__", "__getattr__")
# Modules whose collections are rows or headers that have been read already.
_EAGER_MODULES = (
    *("sqlalchemy.engine.row.", "httpx.", "requests.", "starlette.datastructures.", "multidict."),
    *("frozendict.", "immutables.", "os."),
)


class OverBudget(Exception):
    """The value is too large, or takes too long, to be recorded whole."""


class Converter:
    """Converts one value. With `cut`, what does not fit is left out, in place of raising `OverBudget`.

    With `attributes`, an ordinary object becomes its attributes, in place of a description.
    """

    def __init__(self, budget: float, *, cut: bool = False, attributes: bool = False) -> None:
        self.has_unread = False  # it holds an object whose content could not be read
        self._takes_attributes = attributes
        self.lossy = False  # some part was replaced by a description
        self.omitted = 0  # at least this many bytes were left out
        self.named: list[dict[str, Any]] = []  # the named tuples, which became lists, with their names
        self.renamed: set[tuple[str, str]] = set()  # the alias and name of each field that shows as its alias
        self._room = budget
        self._cut = cut
        self._seconds = _MAX_SECONDS if budget < math.inf else math.inf
        self._cpu_start = time.thread_time()
        self._visits = 0
        # What leads to a cycle stays in here, since walking every path of a web of objects would never end.
        self._entered: dict[object, Any] = {}

    def convert(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if value is None or kind is bool or (kind is int and value.bit_length() < 4096):
            return value
        if kind is float:
            return value if math.isfinite(value) else self._replace(repr(value))
        entered = self._entered
        if id(value) in entered or depth > MAX_DEPTH:
            entered[object()] = None
            self.has_unread |= id(value) not in entered
            return self._replace("<cycle>" if id(value) in entered else "<nested too deep>")
        entered[id(value)] = value
        count = len(entered)
        try:
            return self._object(value, kind, depth + 1)
        except OverBudget:
            raise
        except (Exception, SystemExit) as error:  # a `__repr__` or a serializer may raise anything
            raise_if_from_signal(error)
            self.has_unread = True
            return self._replace(f"<{kind.__name__}>")
        finally:
            if len(entered) == count:
                del entered[id(value)]

    def _object(self, value: Any, kind: Any, depth: int) -> Any:
        if issubclass(kind, _ATOMS):
            return _atom(value, kind)
        if self._takes_attributes and (held := _all_fields(value, kind)) is not None:
            self.has_unread |= is_expired(value)
            return self.convert(held, depth)
        if (_is_model(kind) or issubclass(kind, msgspec.Struct)) and self._is_inert(value, self._room):
            try:
                dumped = _dump(value, kind)
            except Exception as error:
                raise_if_from_signal(error)
                self.lossy = True
            else:
                return self.convert(dumped, depth)
        parts = self._parts(value, kind)
        if type(parts) is dict:
            return self._dict(parts, depth)
        if parts is not None:
            self.lossy |= kind.__module__ == "sqlalchemy.engine.row"  # a list has no names for the columns
            items = self._list(parts, depth)
            if is_named_tuple(kind):
                self.named.append(dict(zip(kind._fields, items, strict=False)))
            return items
        if array_kind(kind) and not issubclass(kind, str | float):
            data = small_array_data(value, numbers_too=self._takes_attributes)
            self.has_unread |= data is None
            return self._replace(describe_array(value) if data is None else self.convert(data, depth))
        return self._leaf(value, kind, depth)

    def _parts(self, value: Any, kind: Any) -> Any:
        parts = _parts(value, kind)
        if (
            type(parts) is dict
            and parts is not value
            and (_is_model(kind) or issubclass(kind, msgspec.Struct))
        ):
            self.renamed |= renamed_fields(kind)
        return parts

    def _dict(self, items: dict[Any, Any], depth: int) -> dict[str, Any]:
        converted = {}
        for key, item in self._affordable(items.items(), len(items)):
            name = self._text(key) if type(key) is str else self._key(key, depth)
            converted[name] = self.convert(item, depth)
        if self._cut and (left := len(items) - len(converted)):
            converted["…"] = self._left_out(left)
        return converted

    def _key(self, key: Any, depth: int) -> str:
        name = self.convert(key, depth)
        if type(name) in (str, int, float, msgspec.Raw):
            return str(msgspec.json.decode(msgspec.json.encode(name)))
        text: str = self._replace(self._describe(key, type(key)))
        return text

    def _list(self, items: Any, depth: int) -> list[Any]:
        converted = [self.convert(item, depth) for item in self._affordable(items, len(items))]
        if self._cut and (left := len(items) - len(converted)):
            converted.append(self._left_out(left))
        return converted

    def _affordable(self, items: Iterable[Any], count: int) -> Iterator[Any]:
        """Yield items while the budget lasts. They are copied first, as another thread may change them."""
        if count * ITEM_BYTES > self._room and not self._cut:
            raise OverBudget
        for item in list(islice(items, int(max(0, min(count, self._room / ITEM_BYTES))))):
            self._room -= ITEM_BYTES
            if self._room < 0 or self._out_of_time():
                if not self._cut:
                    raise OverBudget
                return
            yield item

    def _out_of_time(self) -> bool:
        """Count CPU time, so that a busy or suspended machine does not cut a small value."""
        self._visits += 1
        if not self._visits % 1000:
            spent = time.thread_time() - self._cpu_start
            self._cpu_start += spent
            self._seconds -= spent
        return self._seconds < 0

    def _left_out(self, count: int) -> Any:
        self.omitted += 2 * count
        return self._replace(f"<cut: {count} more>")

    def _text(self, text: str) -> str:
        if self._cut and len(text) > _HEAD_CHARS:
            # The cut goes after a line or a sentence, since no detector would know half of a personal value.
            end = max(text.rfind(mark, _LONGEST_PERSONAL, _HEAD_CHARS) for mark in ("\n", ". ", ", "))
            if end < 0:
                end = len(text[:_HEAD_CHARS].rpartition(" ")[0].rstrip("0123456789 -"))
            self.omitted += len(text) - end
            text = self._replace(f"{text[:end]} <cut: {len(text) - end} more characters>".lstrip())
        self._room -= len(text)
        if self._room < 0 and not self._cut:
            raise OverBudget
        if (clean := printable(text)) is not text and clean != text:
            self.lossy = True
        return clean

    def _leaf(self, value: Any, kind: Any, depth: int) -> Any:
        if issubclass(kind, Enum):
            return self.convert(value._value_, depth)
        if issubclass(kind, bytes | bytearray | memoryview):
            return self._bytes(value)
        if kind is msgspec.Raw:
            return value
        for base, exact in ((str, str.__str__), (float, float.__float__), (int, int.__int__)):
            if issubclass(kind, base) and kind is not int:
                return self.convert(exact(value))
        if issubclass(kind, PurePath):
            return self._text(str(value))
        if kind.__name__ == "ValidatorIterator" and (waiting := _unread_items(value)) is not None:
            return self._list(waiting, depth)
        described = self._describe(value, kind)
        if self._takes_attributes and not callable(value):
            stored = _attributes(value, kind)
            self.has_unread |= not (stored or (stored is not None and _has_repr(kind)))
            return self._replace([described, self._dict(stored or {}, depth)])
        return self._replace(described)

    def _bytes(self, value: bytes) -> Any:
        size = memoryview(value).nbytes
        if self._cut and size > _HEAD_CHARS:
            self.omitted += size
            return self._replace(f"<cut: {size} bytes>")
        self._room -= size * 4 // 3
        if self._room < 0 and not self._cut:
            raise OverBudget
        return bytes(value)

    def _describe(self, value: Any, kind: Any) -> str:
        name = kind.__name__
        # The default repr holds an address, which would make equal calls hash differently.
        if not _has_repr(kind) or callable(value) or not self._is_inert(value, _MAX_REPR * ITEM_BYTES):
            return f"<{name}>"
        started = time.perf_counter()
        text = printable(repr(value))
        self._seconds -= time.perf_counter() - started
        # Cutting could leave half of a personal value, which no detector would know.
        return text if len(text) <= _MAX_REPR else f"<{name}, {len(text)} characters>"

    def _is_inert(self, value: Any, room: float) -> bool:
        """Tell whether all that a value holds is in memory and small enough, so its own code may read it."""
        level = [value]
        for _ in range(MAX_DEPTH):
            below: list[Any] = []
            for item in level:
                kind = type(item)
                if self._out_of_time() or room < 0:
                    return False
                if issubclass(kind, str | bytes):
                    room -= len(item)
                elif not (item is None or issubclass(kind, (int, float, Enum, PurePath, type, *_ATOMS))):
                    parts = self._parts(item, kind)
                    if parts is None and (parts := _attributes(item, kind)) is None:
                        return False
                    room -= len(parts) * ITEM_BYTES
                    if room >= 0:
                        below.extend(parts.values() if type(parts) is dict else parts)
            if not below:
                return room >= 0
            level = below
        return False

    def _replace(self, description: Any) -> Any:
        self.lossy = True
        return description


def printable(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot encode."""
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def _has_repr(kind: Any) -> bool:
    return any("__repr__" in vars(base) for base in kind.__mro__[:-1])


def _all_fields(value: Any, kind: Any) -> Any:
    """Return what a row, a model or a dataclass holds, with what it leaves out when it is serialized."""
    if is_row(kind):
        return columns_of(value)
    if _is_model(kind):
        return vars(value) | (value.__pydantic_private__ or {}) | (value.__pydantic_extra__ or {})
    return _stored_attributes(value, kind) if _field_names(kind) else None


def _atom(value: Any, kind: Any) -> Any:
    try:
        return msgspec.Raw(msgspec.json.encode(value))
    except TypeError:  # a subclass, such as pandas' or freezegun's
        return value.isoformat() if issubclass(kind, date | time_of_day) else str(value)


def _dump(value: Any, kind: Any) -> Any:
    """Let a model serialize itself. `round_trip` leaves out computed fields, which run the agent's code."""
    if issubclass(kind, msgspec.Struct):
        return msgspec.to_builtins(value)
    return value.model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)


def _is_model(kind: Any) -> bool:
    return hasattr(kind, "__pydantic_serializer__") and hasattr(kind, "model_dump")


def _parts(value: Any, kind: Any) -> Any:
    """Return what a container holds, as a dict or a sequence, or None if the value is not a known one."""
    if kind is dict or kind in _SEQUENCES or kind in _VIEWS:
        return value
    if issubclass(kind, dict):  # from its own storage, whatever a subclass overrides
        return dict(value.items() if kind.__module__ == "collections" else dict.items(value))
    for base in _SEQUENCES:
        if issubclass(kind, base):
            return list(base.__iter__(value))
    if _is_model(kind):
        return _model_fields(value, kind)
    if issubclass(kind, msgspec.Struct):
        return dict(zip(kind.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    if names := _field_names(kind):
        # A field that is missing here is one that a descriptor, such as an ORM's, would have to load.
        stored = _stored_attributes(value, kind)
        return {name: stored[name] for name in names if name in stored}
    if issubclass(kind, Mapping):
        return _mapping_items(value, kind)
    return list(value) if issubclass(kind, Sequence) and _is_eager(kind) else None


def _mapping_items(value: Any, kind: Any) -> dict[Any, Any] | None:
    if issubclass(kind, UserDict):
        return dict(vars(value)["data"])
    if kind is ChainMap or kind is MappingProxyType:
        merged: dict[Any, Any] = {}
        for inner in reversed(value.maps if kind is ChainMap else gc.get_referents(value)):
            merged |= _parts(inner, type(inner))
        return merged
    return dict(value) if _is_eager(kind) else None


def _is_eager(kind: Any) -> bool:
    return f"{kind.__module__}.".startswith(_EAGER_MODULES)


def _model_fields(value: Any, kind: Any) -> Any:
    stored = vars(value)
    if kind.__pydantic_root_model__:
        return _parts(stored["root"], type(stored["root"]))
    shown = {
        field.serialization_alias or name: stored[name]
        for name, field in kind.model_fields.items()
        if name in stored and not field.exclude
    }
    return shown | (value.__pydantic_extra__ or {})


def _field_names(kind: Any) -> list[str]:
    """Return the fields of a dataclass, an attrs class or a model of pydantic 1."""
    attrs = [field.name for field in getattr(kind, "__attrs_attrs__", ()) if not field.name.startswith("_")]
    return attrs or list(getattr(kind, "__dataclass_fields__", None) or getattr(kind, "__fields__", ()))


def _stored_attributes(value: Any, kind: Any) -> dict[str, Any]:
    stored = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if type(slot).__name__ == "member_descriptor":
                    try:
                        stored[name] = slot.__get__(value)
                    except AttributeError:
                        continue
    return stored


def _attributes(value: Any, kind: Any) -> dict[str, Any] | None:
    """Return the attributes of an ordinary object, or None if it may produce data when it is read."""
    if kind is range:
        return {}
    if any(hasattr(kind, method) for method in _LAZY_METHODS) or hasattr(kind, "_meta"):
        return None  # `_meta` marks a Django or Peewee model, whose repr may query the database
    return _stored_attributes(value, kind)


def _unread_items(validator: Any) -> Any:
    """Return the rest of the list behind a pydantic `Iterable` field, without moving its iterator."""
    for source in gc.get_referents(validator):
        if type(source) in _LIST_ITERATORS:
            _, (items,), *position = source.__reduce__()
            return items[position[0] :] if position else []
    return None
