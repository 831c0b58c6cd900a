"""A `Sink` that is durable once the local disk is, whatever the server does."""

import os
import time
from collections import Counter, OrderedDict
from pathlib import Path

from msgspec.structs import replace

from backtrail.remote.client import ServerClient
from backtrail.remote.queue import OutboxQueue
from backtrail.remote.sender import Sender
from backtrail.remote.shedding import shed
from backtrail.store.interface import Batch
from backtrail.store.sqlite.audit import Journal

_BASE_SECONDS = 3600  # the server may age or forget an older entry without our knowing
_MAX_BASES = 20_000


class Outbox:
    """Audit entries wait in the journal, which has no cap, so none is ever dropped."""

    def __init__(self, folder: Path, cap_bytes: int, journal: Journal, link: ServerClient) -> None:
        self._queue, self._cap_bytes = OutboxQueue(folder), cap_bytes
        self._journal, self._link = journal, link
        self._bases: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._senders: dict[int, Sender] = {}

    @property
    def _sender(self) -> Sender:
        """Threads do not survive a fork, so each process has its own."""
        pid = os.getpid()
        return self._senders.get(pid) or self._senders.setdefault(
            pid, Sender(self._queue, self._journal, self._link)
        )

    def write(self, batch: Batch) -> None:
        kept, given_up = shed(batch, self._queue.used_bytes() / self._cap_bytes)
        self._queue.put(replace(kept, losses={}), given_up + Counter(batch.losses))
        queued_at = time.monotonic()
        self._bases.update({(entry.run, entry.id): queued_at for part in kept.runs for entry in part.sealed})
        while len(self._bases) > _MAX_BASES:
            self._bases.popitem(last=False)
        self._sender.nudge()

    def holds(self, run: str, sealed_id: str) -> bool:
        queued_at = self._bases.get((run, sealed_id))
        recent = max(time.monotonic() - _BASE_SECONDS, self._sender.last_refusal)
        return queued_at is not None and queued_at > recent

    def deliver(self, timeout: float, stall: float | None) -> bool:
        if self._queue.is_empty() and not self._journal.pending():
            return True
        return self._sender.deliver(timeout, stall) and not self._queue.count_refused()

    def close(self) -> None:
        self._sender.stop()
        self._queue.close()
