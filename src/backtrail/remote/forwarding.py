"""The sink of a process that writes straight to a shared store, and keeps its audit journal at home."""

from collections.abc import Callable, Collection

from backtrail.errors import StoreUnavailable
from backtrail.store.interface import Batch, KnownRecord, MaskingSink, Store
from backtrail.store.sqlite.audit import Journal


class Forwarding:
    """The journal goes before each batch, so what is acknowledged is in the store with its audit entries."""

    def __init__(self, journal: Journal, store: Callable[[], Store], sink: Callable[[], MaskingSink]) -> None:
        """The store opens late: a write tool needs only the journal, and must not wait for the network."""
        self._journal, self._store, self._sink = journal, store, sink

    def write(self, batch: Batch) -> None:
        self._forward()
        self._sink().write(batch)

    def holds(self, run: str, sealed_id: str) -> bool:
        return self._store().holds(run, sealed_id)

    def known_records(
        self, runs: Collection[str], sessions: Collection[str], have: Collection[str]
    ) -> list[KnownRecord] | None:
        return self._sink().known_records(runs, sessions, have)

    def deliver(self, timeout: float, stall: float | None) -> bool:
        """One attempt, within the store's own time-outs. Only what a dead process left can be waiting."""
        try:
            self._forward()
        except StoreUnavailable:
            return False
        return True

    def close(self) -> None:
        """The journal and the store are closed by whoever opened them."""

    def _forward(self) -> None:
        self._journal.forward(lambda links: self._store().audit.receive(links))
