"""Follows the runs that arrive in a store, for work that is done off the ingest path."""

import time
from collections.abc import Iterator

from msgspec import Struct, msgpack

from backtrail.store.interface import Store, StoredRun
from backtrail.store.liveness import has_died, this_process
from backtrail.trace.times import now, to_us

_NAMESPACE = "new_runs"
_PAGE = 5000
_OVERLAP_US = 60 * 10**6  # a write may be stamped this long before it is committed
_LEASE_US = 120 * 10**6
_SAVE_SECONDS = 10


class _Progress(Struct):
    position: tuple[int, str]  # as in `Store.arrivals`
    server: str = ""  # that does the work
    renewed_at: int = 0


class NewRuns:
    """Yields each run once it has ended, and again if more of it arrives. The store keeps the position.

    After a restart the last minute's runs come again, so the work must be safe to repeat. `start` is
    where to begin the first time. Of the servers that are `exclusive`, only one gets runs.
    """

    def __init__(self, store: Store, job: str, *, start: int = 0, exclusive: bool = False) -> None:
        self._store, self._job, self._start = store, job, start
        self._server = this_process() if exclusive else None
        self._handled: set[tuple[int, str]] = set()  # the arrivals after the stored position

    def batches(self, size: int) -> Iterator[list[StoredRun]]:
        """Yield the runs that are new. A batch counts as handled when the next one is asked for."""
        progress, saved_at = self._load(), time.monotonic()
        settled, position = (to_us(now()) - _OVERLAP_US, ""), progress.position
        if self._server and progress.server != self._server:
            self._take_over(progress)
            return
        while page := self._store.arrivals(position, _PAGE):
            new = [arrival for arrival in page if arrival not in self._handled]
            for start in range(0, len(new), size):
                some = new[start : start + size]
                runs = filter(None, map(self._store.run, dict.fromkeys(run for _, run in some)))
                yield [run for run in runs if is_ready(run)]
                self._handled.update(some)
                if time.monotonic() > saved_at + _SAVE_SECONDS:
                    saved_at = time.monotonic()
                    if not self._advance(min(some[-1], settled)):
                        return
            position = page[-1]
        # While runs keep coming, the position is saved now and then, and not on every round.
        is_due = position < settled or to_us(now()) > progress.renewed_at + _SAVE_SECONDS * 10**6
        if position > progress.position and is_due:
            self._advance(min(position, settled))

    def _take_over(self, progress: _Progress) -> None:
        """Claim the job if nobody is doing it. The next round sees whose claim came last."""
        is_idle = progress.renewed_at < to_us(now()) - _LEASE_US
        if (
            not progress.server
            or has_died(progress.server)
            or (is_idle and self._store.arrivals(progress.position, 1))
        ):
            self._save(_Progress(progress.position, this_process(), to_us(now())))

    def _advance(self, position: tuple[int, str]) -> bool:
        """Save the position. Return False if another server has taken over."""
        progress = self._load()
        if self._server and progress.server != self._server:
            return False
        progress.position = max(progress.position, position)
        if self._server:
            progress.renewed_at = to_us(now())
        self._save(progress)
        self._handled = {arrival for arrival in self._handled if arrival > progress.position}
        return True

    def _load(self) -> _Progress:
        stored = self._store.kv_items(_NAMESPACE).get(self._job)
        return msgpack.decode(stored, type=_Progress) if stored else _Progress((self._start, ""))

    def _save(self, progress: _Progress) -> None:
        self._store.kv_put(_NAMESPACE, self._job, msgpack.encode(progress))


def is_ready(run: StoredRun) -> bool:
    """Return whether a run can be examined: it has ended, has its spans and is not a replay."""
    return run.detail == "kept" and run.summary.stop != "running" and run.summary.replay_of is None
