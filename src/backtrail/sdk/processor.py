"""The thread that takes spans through the pipeline, so that the agent's thread only takes snapshots."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from backtrail.errors import BacktrailError
from backtrail.sdk import confidential, guard
from backtrail.sdk.queue import SpanQueue
from backtrail.sdk.versions import git_commit
from backtrail.settings import Settings
from backtrail.store.liveness import this_process
from backtrail.trace.raw import RawSpan
from backtrail.workspace import STALL_SECONDS, Workspace

if TYPE_CHECKING:
    from backtrail.processing.pricing import Pricing

Job = Callable[[Workspace], object]

_UNAVAILABLE = (BacktrailError, OSError)
_TICK_S = 0.2
_RETRY_S = 0.5
_HEARTBEAT_S = 300  # an open run is sent again, or a store on another host would take it for abandoned


class BatchProcessor:
    def __init__(self, settings: Settings, *, recording: bool = True) -> None:
        self.settings = settings
        self.recording = recording and not settings.disabled
        self.workspace = Workspace(settings)
        self.version = settings.version or git_commit(settings.project)
        self.process = this_process()
        self.backlog = SpanQueue(settings.queue_mb * 2**20)
        self.open: dict[str, RawSpan] = {}
        self.jobs: deque[Job] = deque()
        self.started = False
        self.failing = False
        self.working = threading.Lock()
        self.turnstile = threading.Lock()  # lets a fork get `working` between two batches
        self._batch: list[RawSpan] = []
        self._announced: dict[str, float] = {}
        self._reported: Counter[str] = Counter()
        self._lost_at_flush = 0
        self._progress = time.monotonic()
        self._stopping = False
        # Plain locks and a SimpleQueue are safe to use from a signal handler; an Event is not.
        self._requests: SimpleQueue[threading.Lock] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="backtrail-writer", daemon=True)

    @cached_property
    def pricing(self) -> "Pricing":
        from backtrail.processing.pricing import Pricing

        return Pricing(self.settings)

    def successor(self) -> "BatchProcessor":
        return BatchProcessor(self.settings, recording=self.recording)

    def start(self) -> None:
        self.started = True
        with suppress(RuntimeError):  # started by another thread, or the interpreter is shutting down
            self._thread.start()

    def changed(self, span: RawSpan) -> None:
        """An open span that was stored already is stored again."""
        self._announced.pop(span.id, None)

    def waiting(self, run: str, session: str | None) -> list[RawSpan]:
        """Spans of this run or session that the pipeline may not have seen yet."""
        queued = [span for span, _, _ in self.backlog.spans.copy()]
        spans = [*self._batch, *queued, *self.open.copy().values()]
        return [s for s in spans if s.run == run or (session and s.info and s.info.session == session)]

    def flush(self, timeout: float | None) -> bool:
        """With no timeout, waits for as long as there is progress."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        stall = STALL_SECONDS if timeout is None else None
        if self._in_use and not self._drained(deadline, stall):
            return False
        delivered = self.workspace.deliver(max(deadline - time.monotonic(), 0), stall)
        lost = sum(
            count for reason, count in self.backlog.losses.copy().items() if reason.startswith("spans")
        )
        whole, self._lost_at_flush = lost == self._lost_at_flush, lost
        return delivered and whole

    def finish(self) -> None:
        """At the process's end: stores what it can, and leaves a count of the rest."""
        if not self._in_use or self._stopping:
            return
        self.flush(None)
        unstored = len(self._batch) + len(self.backlog.spans)
        losses = self.backlog.losses - self._reported + Counter({"spans_store_unavailable": unstored})
        if losses:
            from backtrail.store.loss_files import note_losses

            note_losses(self.settings.dir, losses)
            guard.warn("the store made no progress, so the last spans were given up.")
            self._stopping = True

    def close(self) -> None:
        self.finish()
        self._stopping = True
        if self.failing:  # its thread may be waiting for the store, and holding its locks
            return
        if self._thread.is_alive():
            self._requests.put(_held_lock())
            self._thread.join(1)
        if not self._thread.is_alive():
            self.workspace.close()

    @property
    def _in_use(self) -> bool:
        return bool(self.started or self.backlog.spans or self.jobs)

    def _drained(self, deadline: float, stall: float | None) -> bool:
        if not self._thread.is_alive():
            return not self._stopping and self._round()
        asked = time.monotonic()
        self._requests.put(done := _held_lock())
        while not done.acquire(timeout=min(max(deadline - time.monotonic(), 0), 0.05)):
            now = time.monotonic()
            if now >= deadline or (stall and now - max(asked, self._progress) > stall):
                return False
        return True

    def _serve(self) -> None:
        requests: list[threading.Lock] = []
        self._warm_up()
        while not self._stopping:
            with suppress(Empty):
                requests.append(self._requests.get(timeout=_RETRY_S if self.failing else _TICK_S))
                while True:
                    requests.append(self._requests.get_nowait())
            if self._stopping or not self._round():
                continue
            while requests:
                requests.pop().release()
            with self._at_work():  # last, so that no flush waits for the ageing
                self._tend()

    def _warm_up(self) -> None:
        with self._at_work(), suppress(Exception):  # the first batch meets the same fault, and reports it
            self.workspace.pipeline.learn([])
        self._progress = time.monotonic()

    def _round(self) -> bool:
        """Stores what was waiting when it began. False while the store is unavailable."""
        due = len(self.backlog.spans)
        while True:
            if not self._batch:
                self._batch = self.backlog.take()
                due -= len(self._batch)
            # Open spans go along: a crash must leave a trail, and their values teach the masking.
            opened = self._unannounced()
            losses = self.backlog.losses.copy() - self._reported
            with self._at_work():
                if (self._batch or opened or losses) and not self._store([*opened, *self._batch], losses):
                    return False
            self._batch = []
            self._reported += losses
            self._progress = time.monotonic()
            self._announced.update({span.id: self._progress for span in opened})
            if due <= 0:
                break
        with self._at_work():
            while self.jobs and self._attempt(self.jobs[0]):
                self.jobs.popleft()
        return not self.jobs

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        with self.turnstile:
            self.working.acquire()
        try:
            yield
        finally:
            self.working.release()

    def _unannounced(self) -> list[RawSpan]:
        still_open = self.open.copy()
        self._announced = {span: at for span, at in self._announced.copy().items() if span in still_open}
        stale = time.monotonic() - _HEARTBEAT_S
        copies = [copy(span) for span in still_open.values() if self._announced.get(span.id, stale) <= stale]
        return [self.backlog.screen(span) for span in copies if span.status == "open"]

    def _store(self, spans: list[RawSpan], losses: Counter[str]) -> bool:
        def write(workspace: Workspace) -> None:
            try:
                workspace.pipeline.learn(confidential.asked_for(spans))
                workspace.pipeline.write(spans, losses)
            except _UNAVAILABLE:
                raise
            except Exception:
                if len(spans) <= 1:
                    self.backlog.losses["spans_unrecordable"] += len(spans)
                    raise
                # One span that the pipeline cannot take must not cost its batch.
                half = len(spans) // 2
                halves.extend([(spans[:half], Counter()), (spans[half:], Counter()), ([], losses)])

        halves: list[tuple[list[RawSpan], Counter[str]]] = []
        return self._attempt(write) and all(self._store(*half) for half in halves)

    def _attempt(self, job: Job) -> bool:
        """False if it should be tried again later."""
        try:
            job(self.workspace)
        except _UNAVAILABLE as error:
            self.failing = True
            guard.warn(f"runs are not being stored. {error}")
            return False
        except Exception as error:
            guard.on_error(error)
        self.failing = False
        return True

    def _tend(self) -> None:
        from backtrail.sdk.background_retention import run_retention_slice

        try:
            run_retention_slice(self.workspace)
        except BacktrailError:
            pass  # if the store stays unavailable, the next batch says so
        except Exception as error:
            guard.on_error(error)


def _held_lock() -> threading.Lock:
    lock = threading.Lock()
    lock.acquire()
    return lock
