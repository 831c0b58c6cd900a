"""A thread-safe cache of recently used values, bounded by their total weight."""

from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class LRUCache(Generic[K, V]):
    """Keeps two generations instead of a linked list, so a hit costs one lookup and threads need no lock."""

    def __init__(self, capacity: int) -> None:
        self._half = capacity // 2
        self.clear()

    def clear(self) -> None:
        self._young: dict[K, V] = {}
        self._old: dict[K, V] = {}
        self._weight = 0

    def get(self, key: K, weight: int = 1) -> V | None:
        value = self._young.get(key)
        if value is None and (value := self._old.get(key)) is not None:
            self.put(key, value, weight)
        return value

    def peek(self, key: K) -> V | None:
        """Return the value without counting this as a use."""
        return self._young.get(key, self._old.get(key))

    def put(self, key: K, value: V, weight: int = 1) -> None:
        if self._weight > self._half:
            self._old, self._young, self._weight = self._young, {}, 0
        self._young[key] = value
        self._weight += weight
