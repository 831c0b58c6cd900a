"""Hands this process's spans to the worker."""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING

from backtrail.errors import StoreUnavailable
from backtrail.log import warn_of_loss
from backtrail.native import monotonic, run_blocking, sleep, start_thread
from backtrail.sdk import guard
from backtrail.sdk.connection import WorkerConnection
from backtrail.sdk.queue import SPAN_BYTES, QueuedFrame, SpanQueue, value_size
from backtrail.sdk.versions import git_commit
from backtrail.store.liveness import this_process
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Feedback
from backtrail.worker import launch, protocol
from backtrail.worker.launch import WorkerProcess, WorkerThread
from backtrail.worker.protocol import Deliver, Frame, Intent, PriceCalls, Setup, encode_frame
from backtrail.workspace import STALL_SECONDS, Workspace

if TYPE_CHECKING:
    from backtrail.processing.pricing import Pricing

_TICK_S = 0.2
_POLL_S = 0.01
_HAND_OVER_S = 0.5
_HEARTBEAT_S = 300  # an open run is sent again, or a store on another host would take it for abandoned
_EXIT_WAIT_S = 2
_SHARED_EXIT_WAIT_S = 0.2


class SpanExporter:
    """Sends a run when it ends, from the thread that ends it, so that it outlives even a killed process.

    A background thread sends the spans of runs that are still under way, and reads acknowledgements.
    """

    def __init__(
        self,
        setup: Setup,
        on_start: Callable[[], None],
        on_thread: Callable[[], None],
        *,
        recording: bool = True,
        worker: WorkerProcess | None = None,
    ) -> None:
        self.setup = setup
        self.settings = settings = setup.settings
        self.recording = recording and not settings.disabled
        self.version = settings.version or git_commit(settings.project)
        self.process = this_process()
        self.open: dict[str, RawSpan] = {}
        self.grown: set[str] = set()  # open spans with new output, sent again once their parents end
        self.queue = SpanQueue(settings.queue_mb * 2**20)
        self.connection = WorkerConnection(setup, self.queue, worker, on_thread)
        self.started = False
        self.paused = False  # frames are made, but not sent
        self.kill_expected = False  # the worker may die with this process, so each run is stored as it ends
        self._on_start = on_start
        self._closed = False
        self._busy = False  # a signal handler or a finalizer may end a span in the middle of `_pump`
        self._stalled = False
        self._prices_requested = False
        self._announced: dict[str, float] = {}
        self._lost_at_flush = 0

    @cached_property
    def workspace(self) -> Workspace:
        """Gives the keys and the address for feedback links. The store is the worker's to open."""
        return Workspace(self.settings)

    def start(self) -> None:
        with self.connection.lock:
            if self.started:
                return
            self.started = True
        self._on_start()
        with suppress(RuntimeError):  # the interpreter is shutting down, and `flush` needs no thread
            start_thread(self._tick)
        self._pump()

    def add(self, span: RawSpan, ends_run: bool) -> None:
        queue = self.queue
        queue.pending.append(span)
        given, output = span.input, span.output
        queue.pending_bytes += SPAN_BYTES + (
            len(given) + len(output)
            if type(given) is bytes and type(output) is bytes
            else (given is not None and value_size(given)) + (output is not None and value_size(output))
        )
        if not self.started:  # the span was opened before the settings changed
            self.start()
        if ends_run:
            # A call outside any run may hold values that only the runs under way can tell to be private.
            self._pump(everything=span.outside and not all(s.outside for s in self.open.copy().values()))
            if queue.unsent:
                self._hand_over()
            if self.kill_expected and span.parent is None and not self._is_reentered():
                self.kill_expected = self.flush(None)  # a broken store is waited for only once
        elif queue.pending_bytes > queue.frame_bytes:
            self._pump()

    def add_feedback(self, report: Feedback) -> None:
        self.queue.feedback.append(report)
        self.start()
        self._pump(everything=True)  # its run may be under way, and knows what to mask in it

    def changed(self, span: RawSpan) -> None:
        """Have an open span sent again."""
        self._announced.pop(span.id, None)

    def record_intent(self, span: RawSpan) -> None:
        """Return once the audit intent of this call is on disk. Raises `StoreUnavailable`."""
        run, session = span.run, span.info and span.info.session

        earlier: list[tuple[QueuedFrame, set[str]]] = []

        def build() -> Intent:
            self._pump()
            earlier[:] = self.queue.for_intent(run, session)
            others = [other for other in self.open.copy().values() if other is not span]
            related = [other for other in others if protocol.is_related(other.run, other.info, run, session)]
            call = span
            if self.queue.withholds(span) and not span.confidential:
                call = copy(span)
                call.confidential = call.within_confidential = True
            own = encode_frame(Frame([*related, call]))
            return Intent(span.id, [*(frame.body for frame, _ in earlier), own])

        run_blocking(self.connection.request, build)
        for frame, runs in earlier:  # or each call of a fast loop would send all those before it again
            frame.sent_with_intent |= runs

    def preload_prices(self) -> None:
        """Have the worker load the price tables, so that they are ready when the first model call ends."""
        if not self._prices_requested:
            self._prices_requested = True
            with suppress(RuntimeError):
                start_thread(self._cost_from_worker, [])

    def cost_of(self, calls: list[RawSpan], *, locally: bool) -> float:
        """Return the cost of these model calls. Without a worker, this process has to load the tables."""
        if not locally and (cost := run_blocking(self._cost_from_worker, calls)) is not None:
            return cost
        return protocol.total_cost(calls, self._pricing.price)

    def flush(self, timeout: float | None) -> bool:
        """Wait until all that was recorded is stored. With no timeout, wait while there is progress."""
        if not (self.started or self.settings.url or self.settings.store):  # else an outbox may hold batches
            return True
        if self._closed or self._is_reentered():
            return False
        self.start()
        try:
            return run_blocking(self._flush, timeout)
        finally:
            self.connection.log_warnings()

    def close(self, replace: Callable[[], None] = lambda: None) -> None:
        """Store what can be stored, leave a count of the rest, and let the worker end.

        `replace` is called just before this exporter stops taking spans, which other threads may still end.
        """
        if self._closed or self._is_reentered():
            return
        if self.started:
            self.flush(None)
        replace()
        self._closed = True
        connection = self.connection
        with connection.lock:  # the worker counts what it has received and cannot store
            connection.read()
            losses = self.queue.unsent_losses()
        connection.log_warnings()
        if losses:
            from backtrail.store.loss_files import note_losses

            note_losses(self.settings.dir, losses)
            warn_of_loss("the worker made no progress, so the last spans were dropped.")
        connection.close(_SHARED_EXIT_WAIT_S if connection.was_forked else _EXIT_WAIT_S)

    def _is_reentered(self) -> bool:
        with self.connection.lock:
            return self._busy

    def _pump(self, *, everything: bool = False, read: bool = False, hurry: bool = False) -> None:
        """Make a frame of what is pending, and send what the socket takes. Never waits for the worker."""
        connection, queue = self.connection, self.queue
        with connection.lock:
            if self._busy or self._closed:
                return
            try:
                self._busy = True
                if read or everything or queue.bytes > queue.frame_bytes:
                    connection.read()
                # Open spans go too: a crash must leave a trail, and the masking learns from their values.
                still_open = self._unannounced() if everything else []
                if queue.pending or queue.feedback or still_open:
                    queue.make_frame(still_open)
                if everything:
                    queue.report_losses()
                if not self.paused:
                    connection.write(hurry)
            except BaseException:  # such as Ctrl+C, which may have come in the middle of a frame
                connection.disconnect()
                raise
            finally:
                self._busy = False

    def _hand_over(self) -> None:
        """Wait briefly for room in the socket, but not again for a worker that is stuck."""
        if self._stalled or self.paused or isinstance(self.connection.worker, WorkerThread):
            return
        deadline = monotonic() + _HAND_OVER_S
        while self.queue.unsent and not (self._closed or self._is_reentered()):
            if monotonic() > deadline:
                self._stalled = True
                return
            self.connection.wait(_POLL_S)
            self._pump(read=True)

    def _tick(self) -> None:
        while not self._closed:
            try:
                next_tick = monotonic() + _TICK_S
                while self.queue.unsent and not self.paused and monotonic() < next_tick:
                    self.connection.wait(_POLL_S)
                    self._pump(read=True)
                self._stalled &= bool(self.queue.unsent)
                sleep(max(0, next_tick - monotonic()))
                self._pump(everything=True)
                self.connection.log_warnings()
                self._reap_earlier_workers()
            except Exception as error:
                guard.on_error(error)

    def _reap_earlier_workers(self) -> None:
        """A worker that forks were still using outlives a change of settings, and must not stay a zombie."""
        with self.connection.lock:
            for pid in launch.children - {getattr(self.connection.worker, "pid", None)}:
                launch.reap(pid)

    def _unannounced(self) -> list[RawSpan]:
        still_open, now = self.open.copy(), monotonic()
        for grown in self.grown.copy():
            if grown not in still_open or still_open[grown].parent not in still_open:
                self.grown.discard(grown)
                self._announced.pop(grown, None)
        recent = {span: at for span, at in self._announced.copy().items() if now - at < _HEARTBEAT_S}
        self._announced = {span: recent.get(span, now) for span in still_open}
        copies = [copy(span) for span in still_open.values() if span.id not in recent]
        return [span for span in copies if span.status == "open"]

    def _flush(self, timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else monotonic() + timeout
        if not self._wait_until_stored(deadline, patient=timeout is not None):
            return False
        left = max(deadline - monotonic(), 0)
        request = Deliver(left, STALL_SECONDS if timeout is None else None)
        try:
            delivered = bool(self.connection.request(lambda: request, left + _HAND_OVER_S).value)
        except StoreUnavailable:
            delivered = False
        self._pump(read=True)
        lost_before, self._lost_at_flush = self._lost_at_flush, self.queue.spans_lost
        return delivered and lost_before == self._lost_at_flush

    def _wait_until_stored(self, deadline: float, *, patient: bool) -> bool:
        connection, queue = self.connection, self.queue
        self._pump(everything=True, hurry=True)
        last, oldest, progress_at = queue.last_number, None, monotonic()
        while (first := queue.oldest_number()) <= last:
            now = monotonic()
            if first != oldest:
                oldest, progress_at = first, now
            silent = now - max(connection.heard_at, progress_at) > protocol.SILENCE_SECONDS
            stuck = silent or protocol.has_stalled(now - progress_at, connection.failing)
            if now >= deadline or self._closed or (stuck and not patient):
                return False
            had_unsent = bool(queue.unsent)
            connection.wait(min(_POLL_S, deadline - now))
            self._pump(read=True, hurry=had_unsent)
        return True

    def _cost_from_worker(self, calls: list[RawSpan]) -> float | None:
        try:
            return self.connection.request(lambda: PriceCalls(encode_frame(Frame(calls.copy())))).value
        except StoreUnavailable:
            return None

    @cached_property
    def _pricing(self) -> "Pricing":
        from backtrail.processing.pricing import Pricing

        return Pricing(self.settings)
