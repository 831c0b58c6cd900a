"""Queues batches on the local disk, so that they are durable whatever the server does."""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, json
from msgspec.structs import replace

from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.forks import PerProcess
from backtrail.remote.client import ServerClient
from backtrail.remote.queue import OutboxQueue
from backtrail.remote.queued_runs import QueuedRuns
from backtrail.remote.sender import REPLY_SECONDS, Sender
from backtrail.remote.shedding import shed
from backtrail.store.interface import Batch, KnownRecord, Sealed
from backtrail.store.known import load_records
from backtrail.store.sqlite.audit import Journal
from backtrail.trace.records import Feedback, Span

_BASE_SECONDS = 3600  # the server may age or forget an older entry without our knowing
_MAX_BASES = 20_000
_LOAD_SECONDS, _LOAD_PAUSE_SECONDS = 1.0, 10.0


class Outbox:
    """A sink that queues for a server. Audit entries wait in the journal, which has no cap."""

    def __init__(self, folder: Path, cap_bytes: int, journal: Journal, client: ServerClient) -> None:
        self._queue, self._cap_bytes = OutboxQueue(folder), cap_bytes
        self.known, self.audit, self._client = QueuedRuns(folder, self._queue), journal, client
        self._bases: OrderedDict[tuple[str, str], float] = OrderedDict()
        self._restarts = 0
        self._sender = PerProcess(lambda: Sender(self._queue, self.known, journal, client))
        self._next_load = -math.inf
        self._unconfirmed = False  # whether the server may have text of ours to mask again

    def write(self, batch: Batch) -> None:
        kept, given_up = shed(batch, self._queue.used_bytes() / self._cap_bytes)
        chunks = self._queue.put(replace(kept, losses={}), given_up + Counter(batch.losses))
        runs = {*(part.id for part in kept.runs), *(report.run for report in kept.feedback)}
        with suppress(StoreUnavailable):  # or the batch would be queued twice
            self.known.add(kept.known, runs, chunks)
        queued_at = time.monotonic()
        self._bases.update({(entry.run, entry.id): queued_at for part in kept.runs for entry in part.sealed})
        while len(self._bases) > _MAX_BASES:
            self._bases.popitem(last=False)
        self._unconfirmed = True
        self._sender.get().nudge()

    def spans(self, run: str) -> list[Span]:
        return [span for part in self.known.parts(run) for span in part.spans]

    def sealed(self, run: str) -> list[Sealed]:
        return [entry for part in self.known.parts(run) for entry in part.sealed]

    def replace_reports(self, reports: Sequence[Feedback]) -> None:
        self.known.replace_reports(reports)

    def holds(self, run: str, sealed_id: str) -> bool:
        if self._restarts != (restarts := self._queue.restarts()):
            self._restarts = restarts
            self._bases.clear()
        queued_at = self._bases.get((run, sealed_id))
        recent = max(time.monotonic() - _BASE_SECONDS, self._sender.get().last_refusal)
        return queued_at is not None and queued_at > recent

    def known_records(
        self, runs: Collection[str], sessions: Collection[str], have: Collection[str]
    ) -> list[KnownRecord]:
        """Return this host's records, and those that the server adds to them."""
        own = load_records(self.known, runs, sessions, have)
        ids = {record.id for record in own}
        others = [each for each in self._ask_for_records(runs, sessions, {*have, *ids}) if each.id not in ids]
        if whole := [record for record in others if record.blob or record.holds == "nothing"]:
            self.known.add(whole)
        return others + own

    def deliver(self, timeout: float, stall: float | None) -> bool:
        deadline = time.monotonic() + timeout
        if (not self._queue.is_empty() or self.audit.pending()) and not self._sender.get().deliver(
            timeout, stall
        ):
            return False
        return self._finish_masking(deadline) and not self._queue.count_refused()

    def close(self) -> None:
        self._sender.get().stop()
        self.known.close()
        self._queue.close()

    def _ask_for_records(
        self, runs: Collection[str], sessions: Collection[str], have: Collection[str]
    ) -> list[KnownRecord]:
        """Ask the server, briefly. Without an answer recording goes on, and the server masks on arrival."""
        if time.monotonic() < self._next_load:
            return []
        try:
            asked = {"runs": list(runs), "sessions": list(sessions), "have": list(have)}
            return json.decode(self._call("known_records", asked, _LOAD_SECONDS), type=list[KnownRecord])
        except (BacktrailError, DecodeError):
            self._next_load = time.monotonic() + _LOAD_PAUSE_SECONDS
            return []

    def _finish_masking(self, deadline: float) -> bool:
        """Clear the sent batches from this disk, and wait until the server has masked its earlier text."""
        if self._unconfirmed:
            self._unconfirmed = False
            try:
                self._queue.truncate_log()
                self._call("finish_masking", {}, min(max(deadline - time.monotonic(), 1), REPLY_SECONDS))
            except BacktrailError:
                self._unconfirmed = True
                return False
        return True

    def _call(self, operation: str, arguments: object, seconds: float) -> bytes:
        headers = {"Content-Type": "application/json"}
        return self._client.post(f"/v1/questions/{operation}", json.encode(arguments), headers, seconds)
