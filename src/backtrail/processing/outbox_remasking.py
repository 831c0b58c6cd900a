"""Masks again what waits on an agent's host for a server, as the server does with what it has received."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Protocol

from backtrail.errors import StoreUnavailable
from backtrail.processing.remasking import Remasker
from backtrail.processing.state import Scope
from backtrail.processing.stored_text import StoredText
from backtrail.processing.value_sealer import marked_as_exposed
from backtrail.processing.vault import corrected_entries
from backtrail.store.interface import Batch, KnownRecord, MaskingSink, RemaskableStore, Sealed
from backtrail.trace.records import Feedback

if TYPE_CHECKING:
    from backtrail.privacy.keys import Keys
    from backtrail.privacy.masker import Masker


class QueueingSink(RemaskableStore, MaskingSink, Protocol):
    """A sink where batches wait on this host for a server."""

    def replace_reports(self, reports: Sequence[Feedback]) -> None: ...


class OutboxRemasker(Remasker):
    """An outbox as a `MaskingSink`. A pass does not wait for the run to end, since the sender will not."""

    def __init__(self, outbox: QueueingSink, keys: "Keys", masker: Callable[[], "Masker"]) -> None:
        super().__init__(outbox, keys, masker)
        self._outbox = outbox

    def write(self, batch: Batch) -> None:
        self._outbox.write(batch)
        with suppress(StoreUnavailable):  # the batch is safe, and the server masks it too
            self._after_write(batch, urgent=True)

    def known_records(
        self, runs: Collection[str], sessions: Collection[str], have: Collection[str]
    ) -> list[KnownRecord]:
        return self._outbox.known_records(runs, sessions, have)

    def _given_up(self, blob: bytes) -> bytes:
        """Leave the blob to the server, which may have the key, but will no longer see the mention."""
        return marked_as_exposed(blob, self._cipher)

    def _replace_reports(self, reports: list[Feedback]) -> None:
        self._outbox.replace_reports(reports)


def reseal_sent(scope: Scope, masker: "Masker", keys: "Keys") -> list[Sealed]:
    """Take the scope's credentials out of the vault entries that this process has lately sealed.

    If one needs correcting, returns all that were checked: the server may lack the key to open them, and
    empties those that nobody has checked.
    """
    resealed = corrected_entries(scope.sealed, keys, StoredText(masker, scope.known).withhold)
    corrected = {(entry.run, entry.id): entry for entry in resealed}
    scope.sealed = deque(corrected.get((entry.run, entry.id), entry) for entry in scope.sealed)
    return list(scope.sealed) if corrected else []
