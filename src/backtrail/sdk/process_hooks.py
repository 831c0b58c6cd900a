"""Adjusts the agent's process, once it records, so that it ends and waits as it would untraced."""

import errno
import faulthandler
import os
import signal
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NoReturn

from backtrail.forks import on_fork
from backtrail.worker import launch
from backtrail.worker.native import start_thread

_WAITS: dict[str, Callable[..., bool]] = {  # each tells from its arguments whether any child will do
    "wait": lambda: True,
    "wait3": lambda options: True,
    "wait4": lambda pid, options: pid == -1,
    "waitpid": lambda pid, options: pid == -1,
    "waitid": lambda kind, which, options: kind == os.P_ALL,
}
_sigterm_pipe: list[int] = []


@cache
def before_hard_exit(finish: Callable[[], None]) -> None:
    """Forked workers, those of multiprocessing among them, end by `os._exit`, which skips exit handlers."""
    leave = os._exit

    def finish_and_leave(status: int) -> NoReturn:
        try:
            finish()
        finally:
            leave(status)

    os._exit = finish_and_leave


@cache
def hide_worker_from_wait() -> None:
    """An agent that waits until it has no children left would otherwise wait for the worker for ever."""
    for name, is_for_any_child in _WAITS.items():
        if hasattr(os, name):
            setattr(os, name, _without_worker(getattr(os, name), is_for_any_child))


def _without_worker(wait: Callable[..., Any], is_for_any_child: Callable[..., bool]) -> Callable[..., Any]:
    @wraps(wait)
    def wait_for_others(*args: Any, **kwargs: Any) -> Any:
        if not (launch.children and is_for_any_child(*args, **kwargs)):
            return wait(*args, **kwargs)
        import psutil

        while any(child.pid not in launch.children for child in psutil.Process().children()):
            result = wait(*args, **kwargs)
            if not result or result[0] not in launch.children:
                return result
            launch.reap(result[0])
        raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))

    return wait_for_others


@cache
def before_raised_sigterm(flush: Callable[[], object]) -> None:
    """uvicorn handles SIGTERM, then restores the default action and raises the signal again."""
    raise_signal = signal.raise_signal

    @wraps(raise_signal)
    def flush_and_raise(number: int, /) -> None:
        if number == signal.SIGTERM and signal.getsignal(number) == signal.SIG_DFL:
            flush()
        raise_signal(number)

    signal.raise_signal = flush_and_raise


def before_sigterm(flush: Callable[[], object]) -> None:
    """Have `flush` called before SIGTERM ends a process that has no handler. Only a worker thread needs this.

    A Python handler would not run while the main thread is inside a C call. The one of `faulthandler` does:
    it writes to a pipe, which wakes a thread of ours.
    """
    if _sigterm_pipe or not hasattr(faulthandler, "register"):
        return
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        _sigterm_pipe[:] = reading, writing = os.pipe()
        os.set_blocking(writing, False)
        faulthandler.register(signal.SIGTERM, writing, all_threads=True)
        start_thread(_flush_and_terminate, reading, flush)


def _flush_and_terminate(pipe: int, flush: Callable[[], object]) -> None:
    if os.read(pipe, 1):
        faulthandler.unregister(signal.SIGTERM)
        try:
            flush()
        finally:
            os.kill(os.getpid(), signal.SIGTERM)


def _forget_sigterm() -> None:
    """A forked child has no thread that reads the pipe."""
    if _sigterm_pipe:
        handler = signal.getsignal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        if handler not in (signal.SIG_DFL, None):  # the agent has set one since, which that has just undone
            signal.signal(signal.SIGTERM, handler)
        while _sigterm_pipe:
            os.close(_sigterm_pipe.pop())


on_fork(in_child=_forget_sigterm)
