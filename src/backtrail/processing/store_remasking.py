"""Masks a store's text again, including the summaries that have outlived their spans."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from backtrail.processing.remasking import Remasker
from backtrail.processing.stored_text import StoredText
from backtrail.store.interface import Store
from backtrail.store.query import RunQuery
from backtrail.trace.records import Summary
from backtrail.trace.scrubbing import scrubbed

if TYPE_CHECKING:
    from backtrail.privacy.keys import Keys
    from backtrail.privacy.masker import Masker


class StoreRemasker(Remasker):
    def __init__(self, store: Store, keys: "Keys", masker: Callable[[], "Masker"]) -> None:
        super().__init__(store, keys, masker)
        self._runs = store

    def _remask_summaries(self, editors: Mapping[str, StoredText]) -> None:
        pairs = ((old, scrubbed(old, editors[old.id].would_mask)) for old in self._summaries(set(editors)))
        if changed := [new for old, new in pairs if new != old]:
            self._runs.eraser.scrub(changed)

    def _summaries(self, wanted: set[str]) -> Iterator[Summary]:
        """Yield these runs' summaries. They are mostly of one session, which is read at once."""
        while wanted:
            if one := self._runs.run(wanted.pop()):
                yield one.summary
                session = one.summary.session
                listed = self._runs.runs(RunQuery(session=session, limit=0)) if session and wanted else []
                yield from (each.summary for each in listed if each.summary.id in wanted)
                wanted -= {each.summary.id for each in listed}
