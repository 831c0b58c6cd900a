"""Splits long lists so that each part fits one database statement."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
SLICE = 1500  # ids or hashes that fit a parameter: ClickHouse takes 128 KiB


def slices(items: Iterable[T], size: int = SLICE) -> Iterator[list[T]]:
    listed = list(items)
    return (listed[start : start + size] for start in range(0, len(listed), size))
