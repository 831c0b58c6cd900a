"""Paths into JSON values, such as `items[0].date`."""

import re
from collections.abc import Iterator
from typing import Any

_INDEX = re.compile(r"\[\d+\]")
_MAX_DEPTH = 12


def leaves(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each scalar or empty container with its path. A value nested too deeply is one leaf."""
    if value and type(value) is dict and depth < _MAX_DEPTH:
        for name, part in value.items():
            yield from leaves(part, f"{path}.{name}" if path else name, depth + 1)
    elif value and type(value) is list and depth < _MAX_DEPTH:
        for index, part in enumerate(value):
            yield from leaves(part, f"{path}[{index}]", depth + 1)
    else:
        yield path, value


def unindexed(path: str) -> str:
    return _INDEX.sub("[]", path) if "[" in path else path


def last_key(path: str) -> str:
    return path.rpartition(".")[2].partition("[")[0]
