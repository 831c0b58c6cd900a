"""Adjusts the agent's process, once it records, so that it ends and waits as it would untraced."""

import errno
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from types import ModuleType
from typing import Any, NoReturn

from backtrail.worker import launch

_WAITS: dict[str, Callable[..., bool]] = {  # each tells from its arguments whether any child will do
    "wait": lambda: True,
    "wait3": lambda options: True,
    "wait4": lambda pid, options: pid == -1,
    "waitpid": lambda pid, options: pid == -1,
    "waitid": lambda kind, which, options: kind == os.P_ALL,
}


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
def before_exit_handlers(finish: Callable[[], object]) -> None:
    """`atexit` would call this after the handlers of any library that is imported later."""
    with suppress(RuntimeError):  # the interpreter is ending already
        threading._register_atexit(finish)  # type: ignore[attr-defined]


@cache
def before_exec(finish: Callable[[], None]) -> None:
    """A new program would inherit the worker as a child that it does not know, and end a worker thread."""

    def finishing(execute: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(execute)
        def finish_and_execute(*args: Any, **kwargs: Any) -> Any:
            finish()
            return execute(*args, **kwargs)

        return finish_and_execute

    os.execv, os.execve = finishing(os.execv), finishing(os.execve)  # the other variants call these


@cache
def around_gevent_patches(pause: Callable[[], None], resume: Callable[[], None]) -> None:
    """Patching changes the owners of Python's import locks, which breaks an import on another thread."""
    from wrapt import register_post_import_hook

    def subscribe(events: ModuleType) -> None:
        def on_event(event: object) -> None:
            if isinstance(event, events.GeventPatchEvent):
                resume()
            if isinstance(event, events.GeventWillPatchModuleEvent):
                pause()

        events.subscribers.append(on_event)

    register_post_import_hook(subscribe, "gevent.events")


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
