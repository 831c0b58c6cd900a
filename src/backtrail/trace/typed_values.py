"""Splits a Python value into plain JSON and a list of its classes, and puts the two together again.

Frameworks send a tool's reply to the model as `str(reply)`, so a replay must return a `Decimal` or a
dataclass and not its JSON. Stored data never decides what is imported or run: only loaded data classes are
used, and their constructors are not called.
"""

import re
import sys
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, deque, namedtuple
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from enum import Enum
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from backtrail.trace.framework_errors import control_flow_status
from backtrail.trace.rows import build_row, columns_of, is_named_tuple, is_row
from backtrail.trace.values import TEXT_BYTES, readable_bytes

Types = list[tuple[str, list[str]]]
"""Each class, as `module:name`, with the JSON pointers of its instances."""

_MAX_PARTS = 100_000
_MAX_DEPTH = 50
_PLAIN = frozenset({str, int, float, bool, type(None)})
_COLLECTIONS = (tuple, set, frozenset, deque, list)  # an ORM has a subclass of list
_SLOTTED = ("langgraph.types", "langgraph.store.base")  # `Send` and `Item` are not dataclasses
_NUMBERED = "builtins:dict"  # one whose keys are integers
_NAMED = "[fields]"  # follows the class of a named tuple
_ZONE_KEY = re.compile(r"zoneinfo\.ZoneInfo\(key='(.+)'\)")


@dataclass(repr=False)
class _RecordedZone(tzinfo):
    """A fixed offset that prints as the time zone of another library did."""

    offset: timedelta | None = None
    text: str = ""

    def utcoffset(self, _: datetime | None) -> timedelta | None:
        return self.offset

    def dst(self, _: datetime | None) -> timedelta:
        return timedelta()

    def tzname(self, _: datetime | None) -> None:
        return None

    def __repr__(self) -> str:
        return self.text


def _dump_bytes(data: bytes) -> Any:
    text = readable_bytes(data)
    return b64encode(data).decode() if text is data else text


_SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    type(Path()): (str, Path),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (timedelta.total_seconds, lambda seconds: timedelta(seconds=seconds)),
    bytes: (_dump_bytes, lambda data: b64decode(data) if type(data) is str else data[TEXT_BYTES].encode()),
}


def flatten(value: Any) -> tuple[Any, Types]:
    """Return the plain value and its classes.

    Objects that hold no data stay as they are, and so does a value that is too large or deep to walk.
    """
    walk = _Walk()
    try:
        plain = walk.visit(value, "", 0)
    except Exception:
        return value, []
    return plain, list(walk.paths.items())


def flatten_rows(value: Any) -> tuple[Any, Types] | None:
    """Do as `flatten` if the value holds a database row, and otherwise return None."""
    walk = _Walk()
    with suppress(Exception):
        plain = walk.visit(value, "", 0)
        if walk.has_rows:
            return plain, list(walk.paths.items())
    return None


class _Walk:
    def __init__(self) -> None:
        self.has_rows = False
        self._rows_above: list[int] = []
        self.paths: dict[str, list[str]] = {}
        self._room = _MAX_PARTS

    def visit(self, value: Any, path: str, depth: int) -> Any:
        cls = type(value)
        if cls in _PLAIN:
            return value
        if cls is not dict and cls is not list and is_row(cls):
            return self._visit_row(value, path, depth)
        parts = value if cls is dict or cls is list else _parts(value)
        is_container = type(parts) in (dict, list)
        self._room -= len(parts) if is_container else 1
        if self._room < 0 or depth > _MAX_DEPTH:
            raise OverflowError
        if parts is not value or (cls is dict and value and all(type(key) is int for key in value)):
            self.paths.setdefault(_class_name(value), []).append(path)
        if type(parts) is dict:
            return {
                key: part if type(part) in _PLAIN else self.visit(part, f"{path}/{_escape(key)}", depth + 1)
                for key, part in parts.items()
            }
        if is_container:
            return [self.visit(part, f"{path}/{index}", depth + 1) for index, part in enumerate(parts)]
        return parts

    def _visit_row(self, row: Any, path: str, depth: int) -> Any:
        """Walk a row's columns, without the references with which an ORM leads back to a row above."""
        self.has_rows = True
        self.paths.setdefault(_class_name(row), []).append(path)
        above, columns = self._rows_above, columns_of(row)
        above.append(id(row))
        if isinstance(columns, dict):
            columns = {name: part for name, part in columns.items() if not self._leads_back(part)}
        plain = self.visit(columns, path, depth)
        above.pop()
        return plain

    def _leads_back(self, part: Any) -> bool:
        return any(id(each) in self._rows_above for each in (part if isinstance(part, list) else [part]))


def _class_name(value: Any) -> str:
    """Name a value's class. A datetime's name includes its time zone, which the ISO format drops."""
    cls = type(value)
    name, zone = f"{cls.__module__}:{cls.__qualname__}", value.tzinfo if cls is datetime else None
    if is_named_tuple(cls):
        return name + _NAMED
    if zone is None or repr(zone) == repr(timezone(value.utcoffset())):
        return name
    return f"{name}[{zone!r}]"


def _in_zone(moment: datetime, zone: str) -> datetime:
    if key := _ZONE_KEY.fullmatch(zone):
        with suppress(LookupError, ValueError):  # this machine does not know the zone
            return moment.astimezone(ZoneInfo(key[1]))
    return moment.replace(tzinfo=_RecordedZone(moment.utcoffset(), zone))


def _parts(value: Any) -> Any:
    cls: Any = type(value)
    if cls in _SCALARS:
        return _SCALARS[cls][0](value)
    if isinstance(value, UUID):  # asyncpg has a class of its own
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, _COLLECTIONS):
        return list(islice(value, _MAX_PARTS + 1))
    if isinstance(value, OrderedDict | Counter):  # psycopg2's rows are ordered dicts
        return dict(value)
    if _is_model(cls):
        given, excluded = vars(value) | (value.__pydantic_extra__ or {}), _excluded_fields(cls)
        return {name: part for name, part in given.items() if name not in excluded}
    if is_dataclass(cls):
        return {field.name: getattr(value, field.name, None) for field in fields(cls)}
    if isinstance(value, Exception) and control_flow_status(cls.__name__):
        return {"args": value.args, **vars(value)}
    if hasattr(cls, "__slots__") and cls.__module__ in _SLOTTED:
        return {
            name: getattr(value, name) for base in cls.__mro__ for name in vars(base).get("__slots__", ())
        }
    return value


def _is_model(cls: type) -> bool:
    return hasattr(cls, "model_construct")


@cache
def _excluded_fields(model: Any) -> frozenset[str]:
    return frozenset(name for name, field in model.model_fields.items() if field.exclude)


def _escape(key: object) -> str:
    return str(key).replace("~", "~0").replace("/", "~1")


def restore(plain: Any, types: Types) -> Any:
    """Return the value that `flatten` took apart. A part that does not fit its class stays plain."""
    classes = {path: name for name, paths in types for path in paths}

    def build(value: Any, path: str) -> Any:
        if type(value) is dict:
            value = {key: build(part, f"{path}/{_escape(key)}") for key, part in value.items()}
        elif type(value) is list:
            value = [build(part, f"{path}/{index}") for index, part in enumerate(value)]
        if path in classes:
            with suppress(Exception):  # an eval case may have been edited, or the class changed
                return _construct(classes[path], value)
        return value

    return build(plain, "") if classes else plain


def _construct(name: str, parts: Any) -> Any:
    if name == _NUMBERED:
        return {int(key): part for key, part in parts.items()}
    if name.endswith(_NAMED):
        return tuple.__new__(_named_tuple(name, tuple(parts)), parts.values())
    cls = _find_class(name)
    if cls is datetime and (zone := name.partition("[")[2][:-1]):
        return _in_zone(datetime.fromisoformat(parts), zone)
    if cls in _SCALARS:
        return _SCALARS[cls][1](parts)
    if is_row(cls):
        return build_row(cls, parts)
    if cls in (*_COLLECTIONS, Counter) or issubclass(cls, Enum | UUID):
        return cls(parts)
    if issubclass(cls, OrderedDict):
        rows = OrderedDict.__new__(cls)
        for key, part in parts.items():
            OrderedDict.__setitem__(rows, key, part)
        return rows
    if issubclass(cls, tuple):
        return tuple.__new__(cls, parts)
    return cls.model_construct(**parts) if _is_model(cls) else _with_fields(cls, parts)


def _with_fields(cls: Any, parts: Any) -> Any:
    if control_flow_status(cls.__name__) and issubclass(cls, Exception):
        instance = Exception.__new__(cls)
    elif is_dataclass(cls) or cls.__module__ in _SLOTTED:
        instance = object.__new__(cls)
    else:
        return parts
    for field, part in parts.items():
        object.__setattr__(instance, field, part)
    return instance


@cache
def _named_tuple(name: str, columns: tuple[str, ...]) -> Any:
    """Find a named tuple's class, or make it again, as a database driver does for each query."""
    with suppress(LookupError):
        if is_named_tuple(cls := _find_class(name)) and cls._fields == columns:
            return cls
    return namedtuple(re.split("[:.]", name.removesuffix(_NAMED))[-1], columns, rename=True)


@cache
def _find_class(name: str) -> Any:
    """Find a loaded class. One that was recorded in a script's `__main__` is in another module now."""
    home, _, qualified = name.partition(":")
    first, *rest = qualified.partition("[")[0].split(".")
    modules = [sys.modules[home]] if home in sys.modules and home != "__main__" else []
    for module in [*modules, *reversed(sys.modules.copy().values())]:
        found = getattr(module, "__dict__", {}).get(first)
        if isinstance(found, type) and (module in modules or found.__module__ == module.__name__):
            for inner in rest:
                found = vars(found)[inner]
            return found
    raise LookupError(name)
