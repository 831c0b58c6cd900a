"""Stores finished runs before SIGTERM ends a process that has no handler, if the worker would end too."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any

from backtrail.forks import on_fork
from backtrail.native import loaded, sleep, start_thread

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # its inode number, which the kernel fixes
_LONGEST_WAIT_S = 120  # Docker waits 10 seconds by default, and Kubernetes 30

_watch: "_NativeWatch | _PythonWatch | None" = None
_ending = False
_forked = False


def is_main_program_of_container() -> bool:
    """Tell whether a container may stop when this process ends, which would kill its worker too."""
    return _is_in_container() and (os.getppid() == 1 or os.getsid(0) <= 1)


def may_be_killed_with_parent() -> bool:
    """Tell whether this is a child of a container's main program, which the container's end kills unwarned.

    A child that handles SIGTERM belongs to a server, which stops its children before it ends.
    """
    multiprocessing = loaded("multiprocessing.process")
    return (
        bool(_forked or (multiprocessing and multiprocessing.parent_process()))
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        and (is_main_program_of_container() or (_is_in_container() and os.getsid(0) == os.getppid()))
    )


def _is_in_container() -> bool:
    try:
        return Path("/proc/self/ns/pid").stat().st_ino != _HOST_PID_NAMESPACE
    except OSError:
        return False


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


def hold_if_ending() -> None:
    """Never return once SIGTERM waits for the flush. Untraced, this thread would not have got here."""
    while _ending:
        sleep(1)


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
        self._handler: SigtermHandler = SigtermHandler(is_fatal=self._is_fatal)
        start_thread(self._wait)

    def start(self) -> None:
        # SIGURG is ignored by default, so the handler may raise it whatever becomes of this one.
        if self._is_fatal and self._handler.has_default_action(signal.SIGURG):
            _set_if_on_main_thread(signal.SIGURG, self._interrupt_main_thread)
        self._handler.install()

    def stop(self) -> None:
        self._handler.uninstall()
        if signal.getsignal(signal.SIGURG) == self._interrupt_main_thread:
            _set_if_on_main_thread(signal.SIGURG, signal.SIG_DFL)

    def _wait(self) -> None:
        self._handler.wait()
        while not self._is_fatal:
            self._flush()
            self._handler.wait()
        try:
            start_thread(self._keep_extending_deadline)
            _flush_before_the_end(self._flush)
        finally:
            self._handler.terminate()

    def _keep_extending_deadline(self) -> None:
        """Put off the alarm for as long as Python code can run."""
        for _ in range(_LONGEST_WAIT_S):
            self._handler.extend_deadline()
            sleep(1)

    def _interrupt_main_thread(self, *_: object) -> None:
        """Flush even inside a C call that keeps the GIL but runs handlers, as a regular expression does."""
        # It fails at once in the middle of our own code, and then our thread takes over.
        if self._handler.is_ending() and _flush_before_the_end(self._flush):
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
        if os.getpid() == 1:
            self._flush()
            return
        start_thread(self._flush_and_terminate)
        if _flush_before_the_end(self._flush):
            os.kill(os.getpid(), signal.SIGTERM)

    def _flush_and_terminate(self) -> None:
        self._flush()
        os.kill(os.getpid(), signal.SIGTERM)


def _flush_before_the_end(flush: Callable[[], bool]) -> bool:
    global _ending
    _ending = True
    return flush()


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


def _after_fork_in_child() -> None:
    global _ending, _forked
    _ending, _forked = False, True
    stop_waiting()  # a child has none of our threads


on_fork(in_child=_after_fork_in_child)
