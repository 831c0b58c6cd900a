"""Stores finished runs before SIGTERM ends a process that has no handler, where the worker would end with it.

A Python handler would not run while the main thread is inside a C call, and the agent's own code would see
it. The handler of `faulthandler` has neither fault: it writes to a pipe, which wakes threads of ours.
"""

import faulthandler
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING

from backtrail.forks import on_fork
from backtrail.native import sleep, start_thread
from backtrail.worker.channel import Channel, channel_pair

if TYPE_CHECKING:
    from backtrail.worker.deadline import SigtermDeadline

_HOST_PID_NAMESPACE = 0xEFFFFFFC  # its inode number, which the kernel fixes
_POSTPONE_EVERY_S = 0.05
_pipe: list[Channel] = []


def is_main_program_of_container() -> bool:
    """Tell whether a container may stop when this process ends, which would kill its worker too."""
    try:
        in_container = Path("/proc/self/ns/pid").stat().st_ino != _HOST_PID_NAMESPACE
    except OSError:
        return False
    return in_container and (os.getppid() == 1 or os.getsid(0) <= 1)


def call_before_sigterm(flush: Callable[[], object]) -> None:
    _wrap_raise_signal(flush)
    if _pipe or not hasattr(faulthandler, "register") or not _has_default_action():
        return
    _pipe[:] = reading, writing = channel_pair()
    writing.setblocking(False)
    deadline = _start_deadline(reading.fileno(), flush) if sys.platform == "linux" else None
    # The handler reads frames without the GIL, so it would crash on those of another thread that is running.
    faulthandler.register(signal.SIGTERM, writing.fileno(), all_threads=False)
    start_thread(_flush_and_terminate, reading, flush, deadline)


def _has_default_action() -> bool:
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@cache
def _wrap_raise_signal(flush: Callable[[], object]) -> None:
    """uvicorn handles SIGTERM, then restores the default action and raises the signal again."""
    raise_signal = signal.raise_signal

    @wraps(raise_signal)
    def flush_and_raise(number: int, /) -> None:
        if number == signal.SIGTERM and _has_default_action():
            flush()
        raise_signal(number)

    signal.raise_signal = flush_and_raise


def _start_deadline(pipe: int, flush: Callable[[], object]) -> "SigtermDeadline | None":
    # Some C calls that hold the GIL run Python's signal handlers, as a regular expression's match does.
    # A handler of a spare signal lets go of the GIL there, so that the runs can be stored after all.
    spare, interrupt = signal.SIGRTMAX - 1, 0
    if signal.getsignal(spare) == signal.SIG_DFL:
        with suppress(ValueError):  # only the main thread may set a handler
            signal.signal(spare, lambda *_: flush())
            interrupt = spare
    try:
        from backtrail.worker.deadline import SigtermDeadline

        return SigtermDeadline(pipe, interrupt)
    except (ImportError, OSError, AttributeError):
        return None


def _flush_and_terminate(
    pipe: Channel, flush: Callable[[], object], deadline: "SigtermDeadline | None"
) -> None:
    signalled = False
    with suppress(OSError):
        pipe.check()
        signalled = bool(pipe.recv(1))
    if _has_default_action():  # else the agent's handler has replaced ours
        faulthandler.unregister(signal.SIGTERM)
    if not signalled:  # the agent has closed the pipe
        return
    flushing = [True]
    try:
        if deadline:
            start_thread(_postpone, deadline, flushing)
        flush()
    finally:
        flushing.clear()
        os.kill(os.getpid(), signal.SIGTERM)


def _postpone(deadline: "SigtermDeadline", flushing: list[bool]) -> None:
    """Put the deadline off for as long as Python's threads get their turns."""
    while flushing:
        deadline.postpone()
        sleep(_POSTPONE_EVERY_S)


def _forget_in_child() -> None:
    """A forked child has no thread that reads the pipe."""
    if _pipe:
        handler = signal.getsignal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        if handler not in (signal.SIG_DFL, None):  # the agent has set one since, which that has just undone
            signal.signal(signal.SIGTERM, handler)
        while _pipe:
            _pipe.pop().close()


on_fork(in_child=_forget_in_child)
