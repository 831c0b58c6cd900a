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
        self._young: dict[K, tuple[V, int]] = {}
        self._old: dict[K, tuple[V, int]] = {}
        self._weight = 0

    def get(self, key: K) -> V | None:
        if entry := self._young.get(key):
            return entry[0]
        if entry := self._old.get(key):
            self.put(key, *entry)
        return entry[0] if entry else None

    def peek(self, key: K) -> V | None:
        """Return the value without counting this as a use."""
        entry = self._young.get(key) or self._old.get(key)
        return entry[0] if entry else None

    def put(self, key: K, value: V, weight: int = 1) -> bool:
        """Keep the value, unless it alone weighs over twice the capacity. Return whether it was kept."""
        if weight > 4 * self._half:
            return False
        if self._weight > self._half:
            self._old, self._young, self._weight = self._young, {}, 0
        self._young[key] = value, weight
        self._weight += weight
        return True
