"""Takes the frames that the worker has received through the pipeline, in batches."""

from _queue import Empty, SimpleQueue
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from backtrail.errors import BacktrailError
from backtrail.log import warn_of_loss
from backtrail.native import monotonic, new_lock, sleep
from backtrail.trace.raw import RawSpan
from backtrail.worker.background_retention import BackgroundRetention
from backtrail.worker.chats import ChatTable
from backtrail.worker.protocol import Frame, count_losses, decode_frame
from backtrail.workspace import Workspace

_UNAVAILABLE = (BacktrailError, OSError)
_BATCH_BYTES = 1_000_000
_BACKLOG_BYTES = 16_000_000
_GATHER_S = 0.1  # how long a frame waits for others, since one commit for all of them costs less
_IDLE_S = 0.2
_RETRY_S = 0.5
_FORK_WAIT_S = 5


class ReceivedFrame:
    def __init__(self, body: bytes, chats: ChatTable, acknowledge: Callable[[], None]) -> None:
        self.size = len(body)
        self.acknowledge = acknowledge
        self._data, self._is_compressed = body, False
        self._chats = chats
        self._decoded: Frame | None = None

    def decode(self) -> Frame:
        """Decode the frame once, however often its batch is tried, since that updates the chats."""
        self._decoded = self._decoded or decode_frame(self.body, self._chats)
        return self._decoded

    @property
    def body(self) -> bytes:
        from zstandard import decompress

        return decompress(self._data) if self._is_compressed else self._data

    def compress(self) -> None:
        from zstandard import compress

        # Copied, because the result keeps the room of the uncompressed size.
        self._data, self._is_compressed = bytes(memoryview(compress(self._data, 1))), True


class BatchProcessor:
    """Any thread may `add`. `run` stores the frames in their order, and keeps them while the store fails."""

    def __init__(self, workspace: Workspace, retention: bool, on_error: Callable[[Exception], None]) -> None:
        self.waiting: deque[ReceivedFrame] = deque()
        self.waiting_bytes = 0
        self.failing = False
        self.unrecordable = 0
        self.progress_at = monotonic()
        self._workspace = workspace
        self._retention = BackgroundRetention(workspace) if retention else None
        self._on_error = on_error
        self._stopping = self._hurried = False
        self._gathering_until = 0.0
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._lock = new_lock()
        self._working = new_lock()
        self._turnstile = new_lock()  # lets `pause` get `_working` between two batches

    def add(self, frame: ReceivedFrame) -> None:
        if self.waiting_bytes > _BACKLOG_BYTES:  # the agent holds each frame too, until it is stored
            frame.compress()
        with self._lock:
            if not self.waiting:
                self.progress_at = monotonic()
            self.waiting.append(frame)
            self.waiting_bytes += frame.size
        # After a lull there is nothing to wait for, and the worker may be killed along with the agent.
        if self.waiting_bytes > _BATCH_BYTES or monotonic() > self._gathering_until:
            self.hurry()

    def hurry(self) -> None:
        if not (self._hurried or self.failing):
            self._hurried = True
            self._wake_ups.put(None)

    def stop(self) -> None:
        self._stopping = True
        self._wake_ups.put(None)

    def pause(self) -> bool:
        """Wait for the batch that is being written, and hold back the next. False if that takes too long."""
        with self._turnstile:
            return not self.failing and bool(self._working.acquire(timeout=_FORK_WAIT_S))

    def resume(self) -> None:
        self._working.release()

    def _warm_up(self) -> None:
        """Load the pipeline and open the store. Raises `ImportError` where this Python cannot load them."""
        with self.at_work():
            try:
                import backtrail.processing.pipeline
            except (ImportError, RuntimeError):  # the agent may be importing a package from its other end
                sleep(_RETRY_S)
                import backtrail.processing.pipeline  # noqa: F401

            with suppress(Exception):  # the first batch meets the same error, and reports it
                self._workspace.pipeline.learn([])

    def run(self) -> None:
        """Store frames until `stop`."""
        self._warm_up()
        while not self._stopping:
            with suppress(Empty):
                self._wake_ups.get(
                    timeout=_RETRY_S if self.failing else _GATHER_S if self.waiting else _IDLE_S
                )
            self._hurried = False
            due = len(self.waiting)
            while due > 0 and not self._stopping and (stored := self._store_batch()):
                due -= stored
            with self.at_work():
                self._apply_retention()

    def unstored(self) -> Counter[str]:
        """Count what is lost if the worker ends now."""
        lost = (count_losses(received.body, "spans_store_unavailable") for received in self.waiting.copy())
        return sum(lost, Counter[str]())

    @contextmanager
    def at_work(self) -> Iterator[None]:
        with self._turnstile:
            self._working.acquire()
        try:
            yield
        finally:
            self._working.release()

    def _store_batch(self) -> int:
        """Store and acknowledge the oldest frames, and return how many. None are while the store fails."""
        batch: list[ReceivedFrame] = []
        with self.at_work():
            if not self._attempt(partial(self._store_oldest, batch)):
                return 0
        with self._lock:
            for _ in batch:
                self.waiting.popleft()
            self.waiting_bytes -= sum(received.size for received in batch)
            self.progress_at = monotonic()
            self._gathering_until = self.progress_at + _GATHER_S
        for received in reversed(batch):  # the newest acknowledges the others of its connection
            received.acknowledge()
        return len(batch)

    def _store_oldest(self, batch: list[ReceivedFrame]) -> None:
        """Store as many frames as make a batch, and put them in `batch`."""
        frames: list[Frame] = []
        size = 0
        while size < _BATCH_BYTES and len(batch) < len(self.waiting):
            batch.append(received := self.waiting[len(batch)])
            frames.append(frame := received.decode())
            # A turn of a long chat is small on the wire, but not once it has a list of all its messages.
            size += received.size + sum(len(span.input) for span in frame.spans if type(span.input) is list)
        pipeline = self._workspace.pipeline
        losses = sum((Counter(frame.losses) for frame in frames if frame.losses), Counter[str]())
        self.unrecordable += losses["spans_unrecordable"]
        # An open span that has ended since, or one that was sent again, needs to be stored only once.
        latest = {(span.run, span.id): span for frame in frames for span in frame.spans}
        if latest or losses:
            self._write(list(latest.values()), losses)
        for frame in frames:
            for report in frame.feedback:
                pipeline.write_feedback(report)

    def _write(self, spans: list[RawSpan], losses: Counter[str]) -> None:
        try:
            self._workspace.pipeline.write(spans, losses)
        except _UNAVAILABLE:
            raise
        except Exception as error:
            if not spans:
                raise
            if len(spans) == 1:
                self._on_error(error)
                self.unrecordable += 1
                losses = losses + Counter(spans_unrecordable=1)
            else:  # one span that the pipeline cannot take must not cost its whole batch
                self._write(spans[: len(spans) // 2], Counter())
                self._write(spans[len(spans) // 2 :], Counter())
            self._write([], losses)

    def _attempt(self, work: Callable[[], object]) -> bool:
        """Do the work. Return False if it should be tried again later."""
        try:
            work()
        except _UNAVAILABLE as error:
            self.failing = True
            warn_of_loss(f"runs are not being stored. {error}")
            return False
        except Exception as error:
            self._on_error(error)
        self.failing = False
        return True

    def _apply_retention(self) -> None:
        try:
            if self._retention and not self.failing:
                self._retention.run_slice()
        except _UNAVAILABLE:
            pass  # if the store stays unavailable, the next batch says so
        except Exception as error:
            self._on_error(error)
