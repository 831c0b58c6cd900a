"""Stores finished runs before SIGTERM ends a process that has no handler, if the worker would end too."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backtrail.forks import on_fork
from backtrail.native import start_thread

if TYPE_CHECKING:
    pass

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # its inode number, which the kernel fixes
_SPARE_SIGNAL = 63  # Linux's SIGRTMAX-1. Nothing sends it: only its place among Python's handlers is used.

_watch: "_NativeWatch | _PythonWatch | None" = None


def is_main_program_of_container() -> bool:
    """Tell whether a container may stop when this process ends, which would kill its worker too."""
    try:
        in_container = Path("/proc/self/ns/pid").stat().st_ino != _HOST_PID_NAMESPACE
    except OSError:
        return False
    return in_container and (os.getppid() == 1 or os.getsid(0) <= 1)


def call_before_sigterm(flush: Callable[[], bool]) -> None:
    """Have SIGTERM's default action wait for `flush`, which returns whether everything is stored."""
    global _watch
    if _watch or sys.platform == "win32":
        return
    try:
        _watch = _NativeWatch(flush)
    except (ImportError, AttributeError, OSError):  # no ctypes, no such C function, or no machine code
        _watch = _PythonWatch(flush)
    _follow_changes_of_handler()
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _watch.start()


def stop_waiting() -> None:
    """Let SIGTERM end the process at once again."""
    global _watch
    watch, _watch = _watch, None
    if watch:
        watch.stop()


class _NativeWatch:
    """Flushes on a thread of ours, and also on the main thread, so that the agent's code stops there."""

    def __init__(self, flush: Callable[[], bool]) -> None:
        from backtrail.sdk.sigterm_handler import SigtermHandler

        self._flush = flush
        self._is_fatal = os.getpid() != 1  # Linux ignores the signal for a container's process 1
        self._handler: SigtermHandler = SigtermHandler(_SPARE_SIGNAL, is_fatal=self._is_fatal)
        start_thread(self._wait)

    def start(self) -> None:
        if self._is_fatal and signal.getsignal(_SPARE_SIGNAL) == signal.SIG_DFL:
            _set_if_on_main_thread(_SPARE_SIGNAL, self._interrupt_main_thread)
        self._handler.install()

    def stop(self) -> None:
        self._handler.uninstall()
        if signal.getsignal(_SPARE_SIGNAL) == self._interrupt_main_thread:
            _set_if_on_main_thread(_SPARE_SIGNAL, signal.SIG_DFL)

    def _wait(self) -> None:
        while True:
            self._handler.wait()
            try:
                self._handler.extend_deadline()
                self._flush()
            finally:
                if self._is_fatal:
                    self._handler.terminate()

    def _interrupt_main_thread(self, *_: object) -> None:
        """Flush even inside a C call that keeps the GIL but runs handlers, as a regular expression does."""
        if self._flush():  # it fails at once in the middle of our own code, and then our thread takes over
            self._handler.terminate()


class _PythonWatch:
    """Flushes from an ordinary handler, which has to wait until a C call returns."""

    def __init__(self, flush: Callable[[], bool]) -> None:
        self._flush = flush

    def start(self) -> None:
        _set_if_on_main_thread(signal.SIGTERM, self._handle)

    def stop(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            _set_if_on_main_thread(signal.SIGTERM, signal.SIG_DFL)

    def _handle(self, *_: object) -> None:
        stop_waiting()
        start_thread(self._flush_and_terminate)
        if self._flush():
            os.kill(os.getpid(), signal.SIGTERM)

    def _flush_and_terminate(self) -> None:
        self._flush()
        os.kill(os.getpid(), signal.SIGTERM)


def _set_if_on_main_thread(number: int, handler: Any) -> None:
    with suppress(ValueError):
        signal.signal(number, handler)


@cache
def _follow_changes_of_handler() -> None:
    """Watch again when the default action is restored, as uvicorn does before it raises the signal anew."""
    set_handler = signal.signal

    @wraps(set_handler)
    def set_and_watch(signalnum: Any, handler: Any) -> Any:
        previous = set_handler(signalnum, handler)
        if _watch and signalnum == signal.SIGTERM and handler == signal.SIG_DFL:
            _watch.start()
        return previous

    signal.signal = set_and_watch


on_fork(in_child=stop_waiting)  # a child has none of our threads
