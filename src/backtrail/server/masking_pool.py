"""Spreads OTLP requests over processes, so that the server masks on every core.

A process takes a whole request. It remembers things about each run and session from one request to the next,
such as retrieved documents and stored histories, so spans of a run or session that another process has
already handled are passed on to that one.
"""

import io
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from backtrail.cache import LRUCache
from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.ingest.otlp.requests import Received
from backtrail.log import logger
from backtrail.server.decompression import LARGE_BODY
from backtrail.server.masking_process import ChildWriter, Reader, ReceivedRun, RequestWriter
from backtrail.trace.raw import RawSpan
from backtrail.workspace import Workspace

P = ParamSpec("P")
T = TypeVar("T")

# Another process starts once requests have waited this long in all, beyond a tolerated share of the time.
_WAIT_TO_GROW_S, _TOLERATED_WAIT = 0.2, 0.25
_RETRY_START_S = 60
_OPEN_RUNS, _RECENT = 100_000, 20_000  # remembered for each process


class _Lane:
    """One process, with the queue of its jobs."""

    def __init__(self, writer: RequestWriter | ChildWriter) -> None:
        self.writer = writer
        self.jobs = ThreadPoolExecutor(1, "backtrail-masking")
        self.queued_bytes = 0
        self._passed_on: deque[tuple[list[RawSpan], Future[None]]] = deque()
        # Open runs are kept apart, so that a burst of short runs cannot evict a long one.
        self._open: LRUCache[int, bool] = LRUCache(_OPEN_RUNS)
        self._recent: LRUCache[int, bool] = LRUCache(_RECENT)

    def call(self, method: Callable[Concatenate[RequestWriter, P], T], *args: P.args, **kw: P.kwargs) -> T:
        if isinstance(self.writer, ChildWriter):
            return self.writer.call(method, *args, **kw)
        return method(self.writer, *args, **kw)

    def accept(self, spans: list[RawSpan]) -> Future[None]:
        """Queue spans from a request that another process has read."""
        written: Future[None] = Future()
        self._passed_on.append((spans, written))
        self.jobs.submit(self.write_accepted)
        return written

    def write_accepted(self) -> None:
        while self._passed_on:
            spans, written = self._passed_on.popleft()
            try:
                written.set_result(self.call(RequestWriter.write, spans))
            except Exception as error:
                written.set_exception(error)

    def knows(self, run_or_session: str | None) -> bool:
        key = hash(run_or_session)
        return run_or_session is not None and bool(self._recent.peek(key) or self._open.peek(key))

    def remember(self, run_or_session: str, *, is_open: bool = False) -> None:
        (self._open if is_open else self._recent).put(hash(run_or_session), True)


class MaskingPool:
    """Masks in the server's own process, and in up to `size - 1` children that start when requests queue."""

    def __init__(self, workspace: Workspace, size: int) -> None:
        self.size = 1 if workspace.settings.has_embedded_store else size
        self._workspace = workspace
        self._own = _Lane(RequestWriter(workspace))
        self._lanes = [self._own]  # the newest first, so the server is the last to get work
        self._lock = threading.Lock()
        self._waited_s, self._waited_at = 0.0, time.monotonic()
        self._is_starting = self._is_closed = False

    @property
    def child_ids(self) -> list[int]:
        return [lane.writer.process.pid for lane in self._lanes if isinstance(lane.writer, ChildWriter)]

    def store(self, reader: Reader, body: io.BytesIO) -> Received:
        """Store a request's spans durably, close its body, and return what could not be read."""
        size = body.seek(0, io.SEEK_END)
        job = partial(self._store, reader, body, time.monotonic())
        unread, passed_on = self._run(job, size, self._own if size > LARGE_BODY else None)
        for write in passed_on:
            write.result()
        return unread

    def tidy(self) -> bool:
        """Do a slice of the store's indexing in the least busy process. Return whether more may be left."""
        return self._run(lambda lane: lane.call(RequestWriter.tidy), 1)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for lane in self._lanes:
            lane.jobs.shutdown()
            if isinstance(lane.writer, ChildWriter):
                lane.writer.close()

    def _run(self, job: Callable[[_Lane], T], size: int, lane: _Lane | None = None) -> T:
        with self._lock:
            if self._is_closed:
                raise StoreUnavailable("The server is stopping.")
            lane = lane or min(self._lanes, key=lambda each: each.queued_bytes)
            lane.queued_bytes += size
        try:
            return lane.jobs.submit(job, lane).result()
        finally:
            with self._lock:
                lane.queued_bytes -= size

    def _store(
        self, reader: Reader, body: io.BytesIO, queued_at: float, lane: _Lane
    ) -> tuple[Received, list[Future[None]]]:
        """Run in the lane's thread, which never waits for another lane."""
        self._note_wait(queued_at)
        runs, unread = lane.call(RequestWriter.read, reader, body)
        body.close()  # a child has closed only its copy
        passed_on = [
            owner.accept(lane.call(RequestWriter.hand_over, ids))
            for owner, ids in self._assign(runs, lane).items()
            if owner is not lane
        ]
        lane.write_accepted()  # first, because they are few and another request waits for them
        lane.call(RequestWriter.write_rest)
        return unread, passed_on

    def _assign(self, runs: list[ReceivedRun], default: _Lane) -> dict[_Lane, list[str]]:
        """Give each run to the process that has its earlier spans, or else to the one with its session."""
        assigned = defaultdict(list)
        with self._lock:
            for run in runs:
                of_session = self._owner_of(run.session)
                owner = self._owner_of(run.id) or of_session or default
                owner.remember(run.id, is_open=not run.ended)
                if run.session:
                    (of_session or owner).remember(run.session)
                assigned[owner].append(run.id)
        return assigned

    def _owner_of(self, run_or_session: str | None) -> _Lane | None:
        return next((lane for lane in self._lanes if lane.knows(run_or_session)), None)

    def _note_wait(self, queued_at: float) -> None:
        with self._lock:
            now = time.monotonic()
            earlier = max(self._waited_s - (now - self._waited_at) * _TOLERATED_WAIT, 0)
            self._waited_s, self._waited_at = earlier + now - queued_at, now
            if self._waited_s > _WAIT_TO_GROW_S and len(self._lanes) < self.size and not self._is_starting:
                self._is_starting = True
                threading.Thread(target=self._run_child, daemon=True).start()

    def _run_child(self) -> None:
        """Start a child, and give it work until it ends. Load then starts another in its place."""
        if not (child := self._start_child()):
            return
        code = child.process.wait()
        with self._lock:
            if self._is_closed:
                return
            self._lanes = [lane for lane in self._lanes if lane.writer is not child]
        logger.warning("A masking process ended with code %s. Exporters resend what it had not stored.", code)
        self._workspace.remasker.catch_up(adopt=True)

    def _start_child(self) -> ChildWriter | None:
        try:
            self._workspace.remasker.keep_to_own_tasks()
            child = ChildWriter(self._workspace)
            child.wait_until_ready()
            with self._lock:
                if not self._is_closed:
                    self._lanes = [_Lane(child), *self._lanes]
            return child
        except (OSError, BacktrailError) as error:
            logger.warning("Cannot start another masking process: %s", error)
            time.sleep(_RETRY_START_S)
            return None
        finally:
            with self._lock:
                self._is_starting, self._waited_s = False, 0
