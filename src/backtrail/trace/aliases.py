"""Restores the names of fields that are recorded under an alias, since masking goes by either."""

import re
from collections import defaultdict
from functools import lru_cache
from typing import Any

import msgspec


@lru_cache(maxsize=512)
def renamed_fields(kind: Any) -> frozenset[tuple[str, str]]:
    """Return the alias and name of each field of a model or struct whose alias is another word."""
    if issubclass(kind, msgspec.Struct):
        pairs = list(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))
    else:
        pairs = [(field.serialization_alias or name, name) for name, field in kind.model_fields.items()]
    return frozenset((alias, name) for alias, name in pairs if _letters(alias) != _letters(name))


def _letters(key: str) -> str:
    return re.sub(r"[\W_]", "", key).lower()


def with_field_names(plain: Any, renamed: set[tuple[str, str]]) -> Any:
    """Return a copy of plain data in which each alias is replaced by the names that it stands for."""
    names = defaultdict(list)
    for alias, name in sorted(renamed):
        names[alias].append(name)

    def copy(value: Any) -> Any:
        if type(value) is list:
            return list(map(copy, value))
        if type(value) is not dict:
            return value
        parts = zip(value, map(copy, value.values()), strict=True)
        return {name: part for key, part in parts for name in names.get(key, (key,))}

    return copy(plain)
