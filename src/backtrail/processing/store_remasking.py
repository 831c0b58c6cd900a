"""Masks a store's text again, including the summaries that have outlived their spans."""

from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING

from backtrail.processing.remasking import Remasker
from backtrail.processing.stored_text import StoredText
from backtrail.store.interface import Store, StoredRun
from backtrail.store.query import RunQuery, RunScope
from backtrail.trace.counters import labels_in
from backtrail.trace.scrubbing import scrubbed

if TYPE_CHECKING:
    from backtrail.privacy.keys import Keys
    from backtrail.privacy.masker import Masker

_MOMENT = timedelta(seconds=1)


class StoreRemasker(Remasker):
    def __init__(self, store: Store, keys: "Keys", masker: Callable[[], "Masker"]) -> None:
        super().__init__(store, keys, masker)
        self._runs = store

    def _remask_summaries(self, editors: Mapping[str, StoredText]) -> None:
        runs = list(self._stored(set(editors)))
        pairs = ((run.summary, scrubbed(run.summary, editors[run.summary.id].would_mask)) for run in runs)
        if changed := [new for old, new in pairs if new != old]:
            self._runs.eraser.scrub(changed)
        if runs:
            times = [run.at for run in runs]
            rollups = self._runs.rollups(RunScope(since=min(times), until=max(times) + _MOMENT), "month")
            labels = labels_in(each.counters for each in rollups)
            for editor in set(editors.values()):
                if private := list(filter(editor.would_mask, labels)):
                    self._runs.eraser.scrub_labels(
                        private, {run for run in editors if editors[run] is editor}
                    )

    def _stored(self, wanted: set[str]) -> Iterator[StoredRun]:
        """Yield these runs. They are mostly of one session, which is read at once."""
        while wanted:
            if one := self._runs.run(wanted.pop()):
                yield one
                session = one.summary.session
                listed = self._runs.runs(RunQuery(session=session, limit=0)) if session and wanted else []
                yield from (each for each in listed if each.summary.id in wanted)
                wanted -= {each.summary.id for each in listed}
