"""Takes database rows apart into their columns and builds them again, with no connection to a database."""

import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

Columns = dict[str, Any]


def _asyncpg_record(columns: Columns) -> Any:
    places = {name: place for place, name in enumerate(columns)}
    return sys.modules["asyncpg.protocol.protocol"]._create_record(places, tuple(columns.values()))


def _sqlalchemy_row(columns: Columns) -> Any:
    return sys.modules["sqlalchemy.engine"].result_tuple(list(columns))(columns.values())


def _sqlite_row(columns: Columns) -> Any:
    sqlite3 = sys.modules["sqlite3"]
    names = ", ".join('NULL AS "{}"'.format(name.replace('"', '""')) for name in columns)
    with closing(sqlite3.connect(":memory:")) as connection:  # a row takes its names from a cursor
        return sqlite3.Row(connection.execute(f"SELECT {names}"), tuple(columns.values()))


# By package and class name: how to read such a row, and how to build it.
_ROWS: dict[tuple[str, str], tuple[Callable[[Any], Columns], Callable[[Columns], Any]]] = {
    ("asyncpg", "Record"): (dict, _asyncpg_record),
    ("sqlalchemy", "Row"): (lambda row: row._asdict(), _sqlalchemy_row),
    ("sqlalchemy", "RowMapping"): (dict, lambda columns: _sqlalchemy_row(columns)._mapping),
    ("sqlite3", "Row"): (dict, _sqlite_row),
}


def _key(cls: type) -> tuple[str, str]:
    return cls.__module__.partition(".")[0], cls.__name__


def _is_mapped(cls: type) -> bool:
    return "_sa_class_manager" in vars(cls)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and type(getattr(cls, "_fields", None)) is tuple


def is_row(cls: type) -> bool:
    """Tell whether this is a driver's row class, a named tuple, or a class that SQLAlchemy maps."""
    return _key(cls) in _ROWS or _is_mapped(cls) or is_named_tuple(cls)


def columns_of(row: Any) -> Columns | list[Any]:
    """Return what a row has loaded. Nothing is queried. If two columns share a name, return their values."""
    if is_named_tuple(type(row)):
        return dict(zip(row._fields, row, strict=True))
    if _key(type(row)) not in _ROWS:
        return {name: value for name, value in vars(row).items() if not name.startswith("_")}
    columns = _ROWS[_key(type(row))][0](row)
    return columns if len(columns) == len(row) else list(row)


def is_expired(row: Any) -> bool:
    """Tell whether SQLAlchemy has dropped columns of this row, as after a commit, to load them again."""
    return _is_mapped(type(row)) and bool(row._sa_instance_state.expired_attributes)


def build_row(cls: Any, columns: Columns) -> Any:
    if _key(cls) in _ROWS:
        return _ROWS[_key(cls)][1](dict(columns.items()))
    cls.__mapper__.registry.configure()
    row = cls._sa_class_manager.new_instance()
    vars(row).update(columns)
    return row
