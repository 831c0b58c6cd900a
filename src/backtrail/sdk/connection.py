"""Connects this process to its worker. If the worker dies, it starts another and sends again."""

import _socket
import errno
import math
from collections.abc import Callable
from contextlib import suppress

from backtrail.errors import StoreUnavailable, raise_if_from_signal, suppress_own
from backtrail.log import logger
from backtrail.native import monotonic, new_lock, sleep, wait_for_socket
from backtrail.sdk import guard
from backtrail.sdk.queue import SpanQueue
from backtrail.worker import launch, protocol
from backtrail.worker.channel import Channel
from backtrail.worker.launch import WorkerProcess, WorkerThread
from backtrail.worker.protocol import HEADER, NO_SIGPIPE, Reply, Setup, WorkerRequest

_SEND_BUFFER = 4 * 2**20  # as far as the system allows
_QUICK_RESTARTS = 10
_RESTART_DELAY_S = 2
_MAX_CRASHES = 3
_SIGKILL = 9


class WorkerConnection:
    """Sends the queue's frames. Hold `lock` for all but `request` and `wait`, the only methods that block."""

    def __init__(
        self, setup: Setup, queue: SpanQueue, worker: WorkerProcess | None, on_thread: Callable[[], None]
    ) -> None:
        self.lock = new_lock()
        self.worker: WorkerProcess | WorkerThread | None = worker
        self.failing = False
        self.heard_at = monotonic()
        self.warnings: list[str] = []
        self.was_forked = False
        self._setup = setup
        self._queue = queue
        self._on_thread = on_thread
        self._needs_thread = False
        self._closed = False
        self._spans: Channel | None = None
        self._offset = 0  # how much of the first unsent frame has been sent
        self._received = b""
        self._idle: list[Channel] = []
        self._channels: set[Channel] = set()
        self._starts = self._crashes = 0  # since the last acknowledgement
        self._started_at = 0.0

    def write(self, hurry: bool = False) -> None:
        """Send as much as the socket takes without waiting."""
        for _ in range(2):
            try:
                channel = self._spans or self._connect_spans()
                channel.check()
                unsent = self._queue.unsent
                while unsent:
                    data = unsent[0].message
                    sent = channel.send(
                        memoryview(data)[self._offset :] if self._offset else data, NO_SIGPIPE
                    )
                    self._offset += sent
                    if self._offset == len(data):
                        self._offset = 0
                        unsent.popleft()
                if hurry:
                    channel.send(protocol.HURRY, NO_SIGPIPE)
                return
            except BlockingIOError:
                return
            except OSError as error:
                raise_if_from_signal(error)
                self.disconnect()

    def read(self) -> None:
        """Take in the worker's acknowledgements and warnings."""
        if self._spans is None:
            return
        ended = True
        try:
            self._spans.check()
            while data := self._spans.recv(65536):
                self._received += data
        except OSError as error:
            raise_if_from_signal(error)
            ended = not isinstance(error, BlockingIOError)
        while len(self._received) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            status = protocol.decode_status(self._received[HEADER.size : end])
            self._received = self._received[end:]
            self.failing, self.heard_at = status.failing, monotonic()
            self.warnings += status.warnings
            if self._queue.acknowledge(status.stored):
                self._starts = self._crashes = 0
        if ended:
            self.disconnect()

    def log_warnings(self) -> None:
        """Log what the worker has warned of. Not under the lock, since a log handler is the agent's code."""
        with suppress(IndexError):
            while True:
                logger.warning("%s", self.warnings.pop(0))

    def wait(self, seconds: float) -> None:
        """Wait until there may be something to read or write."""
        with suppress_own(OSError, ValueError):  # another thread has just closed it
            if channel := self._spans:
                return wait_for_socket(channel, seconds, write=bool(self._queue.unsent))
        return sleep(seconds)

    def disconnect(self) -> None:
        """Drop the span connection. The next `write` opens another, and sends what is not acknowledged."""
        if self._spans:
            self._close_channel(self._spans)
        self._spans, self._offset, self._received = None, 0, b""
        self._queue.rewind()

    def request(self, build: Callable[[], WorkerRequest], timeout: float = math.inf) -> Reply:
        """Send a request, again if the worker dies, and return its reply. Raises `StoreUnavailable`."""
        reason: object = None
        for _ in range(_QUICK_RESTARTS):
            try:
                reply = self._exchange(build, timeout)
            except OSError as error:
                raise_if_from_signal(error)
                if isinstance(error, TimeoutError):
                    reason = "it is stopped or overloaded"
                    break
                reason = error
                sleep(0.01)  # a dying process closes its sockets one by one
            else:
                if reply.error:
                    raise StoreUnavailable(reply.error)
                return reply
        raise StoreUnavailable(f"Backtrail's worker does not answer: {reason}.")

    def close(self, seconds: float) -> None:
        self._closed = True
        for channel in self._channels.copy():
            self._close_channel(channel)
        self._spans = None
        if worker := self.worker:
            self.worker = None
            worker.close(seconds)

    def leave_to_parent(self) -> WorkerProcess | None:
        """Close a forked child's copies of the connections, and return the worker if it can be shared."""
        self._closed = True
        for channel in self._channels:
            channel.close()
        return self.worker if isinstance(self.worker, WorkerProcess) else None

    def _exchange(self, build: Callable[[], WorkerRequest], timeout: float) -> Reply:
        with self.lock:
            channel = self._idle.pop() if self._idle else self._connect()
        try:
            channel.check()
            channel.settimeout(min(timeout, protocol.SILENCE_SECONDS))
            channel.sendall(protocol.message(protocol.encode(build())), NO_SIGPIPE)
            deadline = monotonic() + timeout
            while not (body := protocol.receive(channel)[0]):
                if monotonic() > deadline:
                    raise TimeoutError
        except BaseException:
            self._close_channel(channel)
            raise
        self._idle.append(channel)
        return protocol.decode_reply(body)

    def _connect_spans(self) -> Channel:
        channel = self._connect()
        channel.setblocking(False)
        with suppress_own(OSError):
            channel.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _SEND_BUFFER)
        self._spans, self.heard_at = channel, monotonic()
        return channel

    def _connect(self) -> Channel:
        if self._closed:
            raise ConnectionAbortedError("recording has ended")
        try:
            channel = self.worker.connect() if self.worker else None
        except OSError as error:
            if not isinstance(error, ConnectionError) and error.errno != errno.EBADF:
                raise
            channel = None
            self._note_death(let_go=error.errno == errno.EBADF)
        channel = channel or self._start_worker().connect()
        self._channels.add(channel)
        return channel

    def _start_worker(self) -> WorkerProcess | WorkerThread:
        if self._starts >= _QUICK_RESTARTS and monotonic() - self._started_at < _RESTART_DELAY_S:
            raise ConnectionRefusedError("it keeps ending")
        self._starts, self._started_at = self._starts + 1, monotonic()
        if not (self._needs_thread or launch.reason_for_thread(self._setup.settings)):
            with suppress_own(OSError, UnicodeError, NotImplementedError):
                self.worker = WorkerProcess(self._setup)
        if self.worker is None:
            self._on_thread()  # first, since its imports and the thread's could wait for each other
            self.worker = WorkerThread(self._setup, lambda error: guard.on_error(error))
        return self.worker

    def _note_death(self, *, let_go: bool) -> None:
        """`let_go` says that the agent has closed our sockets, at which a healthy worker ends."""
        worker, self.worker = self.worker, None
        code = worker.close(0.1) if worker else None
        while self._idle:
            self._close_channel(self._idle.pop())
        self.disconnect()
        if code is None or let_go:
            self._needs_thread = self._starts >= _QUICK_RESTARTS
        elif code >= 0:  # it ended by itself, so this Python cannot run it
            self._needs_thread = True
        elif code != -_SIGKILL:
            self._crashes += 1
            if self._crashes >= _MAX_CRASHES and self._queue.frames:
                # A frame that crashes the worker would otherwise hold up all later ones for ever.
                self._queue.drop_oldest()

    def _close_channel(self, channel: Channel) -> None:
        self._channels.discard(channel)
        channel.hang_up()
