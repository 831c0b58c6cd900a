"""Gives the operating system's own threads, waits and clock, whatever gevent or freezegun has replaced.

On a greenlet, our work would stall every request of the agent, and a blocking wait would stop them all.
"""

import _thread
import select
import signal
import sys
import time
from _socket import socket
from _thread import RLock, _local
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeVar

T = TypeVar("T")
_thread_state = _local()


def loaded(module: str) -> Any:
    """Return the module if the program uses it, or else None. Wait if another thread is importing it."""
    return import_module(module) if sys.modules.get(module) else None


def original(module: str, name: str) -> Any:
    if monkey := loaded("gevent.monkey"):
        return monkey.get_original(module, name)
    if patcher := loaded("eventlet.patcher"):
        return getattr(patcher.original(module), name)
    return getattr(import_module(module), name)


# Looked up once, as our threads go on while the agent imports gevent and patches.
_start_new_thread = original("_thread", "start_new_thread")
_allocate_lock = original("_thread", "allocate_lock")
_select_or_poll = original("select", "select" if sys.platform == "win32" else "poll")


def start_thread(function: Callable[..., object], *args: Any) -> None:
    """Start a thread that does not keep the process alive."""
    with _signals_blocked():
        _start_new_thread(_run_as_own_thread, (function, args))


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """A new thread inherits this. Otherwise it would be given each signal that the agent has blocked."""
    if sys.platform == "win32":
        yield
        return
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}  # a crash reporter needs these
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def is_own_thread() -> bool:
    return hasattr(_thread_state, "is_own")


def _run_as_own_thread(function: Callable[..., object], args: tuple[Any, ...]) -> None:
    _thread_state.is_own = True
    function(*args)


def are_locks_patched() -> bool:
    return _allocate_lock is not _thread.allocate_lock


def new_lock() -> Any:
    """Return a reentrant lock, so that a signal handler or a finalizer cannot deadlock its own thread."""
    return RLock()


def plain_lock() -> Any:
    """Return a lock for work that does not wait for the network. gevent's own may never wake a thread."""
    return _allocate_lock()


def network_lock() -> Any:
    """Return a lock that may be held during a request, in which gevent runs the thread's other greenlets."""
    return plain_lock() if is_own_thread() else import_module("threading").Lock()


class NativeCondition:
    """Lets threads wait for a change, as `threading.Condition` does where gevent has not patched it."""

    def __init__(self) -> None:
        self._lock = plain_lock()
        self._waiters: list[Any] = []

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def notify_all(self) -> None:
        while self._waiters:
            self._waiters.pop().release()

    def wait(self, seconds: float) -> None:
        (waiter := plain_lock()).acquire()
        self._waiters.append(waiter)
        self._lock.release()
        try:
            waiter.acquire(timeout=seconds)
        finally:
            self._lock.acquire()
            if waiter in self._waiters:
                self._waiters.remove(waiter)

    def wait_for(self, is_true: Callable[[], object], seconds: float) -> None:
        deadline = monotonic() + seconds
        while not is_true() and (left := deadline - monotonic()) > 0:
            self.wait(left)


def sleep(seconds: float) -> None:
    """Wait without `time.sleep`, which an agent's tests often replace with a mock."""
    lock = plain_lock()
    lock.acquire()
    lock.acquire(timeout=seconds)


def monotonic() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC) if sys.platform != "win32" else time.monotonic()


def wait_for_socket(channel: socket, seconds: float, *, write: bool) -> None:
    """Wait until the socket can be read, or with `write` also until it can be written."""
    if sys.platform == "win32":
        _select_or_poll([channel], [channel] * write, [], seconds)
    else:  # `select` refuses descriptors above 1023
        poller = _select_or_poll()
        poller.register(channel, select.POLLIN | select.POLLOUT * write)
        poller.poll(seconds * 1000)


def run_blocking(function: Callable[..., T], *args: Any) -> T:
    """Call a function that waits. Under gevent it runs on a thread, so that other greenlets go on."""
    if not is_own_thread() and (monkey := loaded("gevent.monkey")) and monkey.is_module_patched("socket"):
        hub = sys.modules["gevent"].get_hub()
        if sys.modules["gevent"].getcurrent() is not hub:  # the hub itself, in a signal handler, cannot wait
            result, error = hub.threadpool.apply(_outcome, (function, args))
            if error:
                raise error
            return result  # type: ignore[no-any-return]
    return function(*args)


def _outcome(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    """Return an exception in place of raising it, which gevent would print."""
    try:
        return function(*args), None
    except Exception as error:
        return None, error
