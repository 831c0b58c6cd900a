"""Writes straight to a shared store, and forwards the audit entries that wait in the local journal."""

import time
from collections.abc import Callable, Collection

from backtrail.audit.entries import ChainEntry
from backtrail.errors import StoreUnavailable
from backtrail.store.interface import Batch, KnownRecord, MaskingSink, Store
from backtrail.store.sqlite.audit import Journal

_READ_BACK_PAUSES_S = (0, 0.05, 0.2, 0.75)  # a replica may lag


class Forwarding:
    """Sends the journal before each batch, so an acknowledged batch is stored with its audit entries."""

    def __init__(self, journal: Journal, store: Callable[[], Store], sink: Callable[[], MaskingSink]) -> None:
        """Open the store lazily: a write tool needs only the journal, and must not wait for the network."""
        self._journal, self._store, self._sink = journal, store, sink

    def write(self, batch: Batch) -> None:
        self._forward()
        self._sink().write(batch)

    def holds(self, run: str, sealed_id: str) -> bool:
        return self._store().holds(run, sealed_id)

    def known_records(
        self, runs: Collection[str], sessions: Collection[str], have: Collection[str]
    ) -> list[KnownRecord]:
        return self._sink().known_records(runs, sessions, have)

    def deliver(self) -> bool:
        """Try once, within the store's own timeouts. Only a dead process can have left anything waiting."""
        try:
            self._forward()
        except StoreUnavailable:
            return False
        return True

    def close(self) -> None:
        """Do nothing: whoever opened the journal and the store closes them."""

    def _forward(self) -> None:
        self._journal.forward(self._send)

    def _send(self, entries: list[ChainEntry]) -> None:
        """Store entries and read them back, since a proxy's 200 in the store's place looks like success."""
        log, first = self._store().audit, entries[0]
        log.receive(entries)
        for pause in _READ_BACK_PAUSES_S:
            time.sleep(pause)
            stored = log.read(first.chain, first.seq - 1, 2 * len(entries))  # a copied folder may add rivals
            if {each.hash for each in entries} <= {each.hash for each in stored}:
                return
        raise StoreUnavailable(
            "The store accepted audit entries but does not return them, so they stay on this disk. "
            "Check BACKTRAIL_STORE, and any proxy in front of it."
        )
