"""Carries the current span, and no other context, into the tasks of a `ThreadPoolExecutor`.

Any other thread may go on to serve other runs, so it learns only which run started it.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

patched = False
thread_of: ContextVar[str | None] = ContextVar("backtrail_thread_of", default=None)
"""The id of the run that started this thread. What that run knows is masked in this thread's runs too."""


def patch(current: ContextVar[Any]) -> None:
    """Wrap `Thread.start` and `ThreadPoolExecutor.submit`, unless that has been done."""
    global patched
    if patched:
        return
    patched = True
    _patch_thread(current)
    with suppress(RuntimeError):  # once the main thread has ended, Python lets nobody load the pool
        from concurrent.futures import ThreadPoolExecutor

        submit: Callable[..., Any] = ThreadPoolExecutor.submit

        @wraps(submit)
        def submit_with_span(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if (active := current.get()) is None:
                return submit(pool, function, *args, **kwargs)
            task = partial(_call_within, current, active, function)
            # The pool may start a thread now, which belongs to no run.
            return _call_within(current, None, submit, pool, task, *args, **kwargs)

        ThreadPoolExecutor.submit = submit_with_span  # type: ignore[method-assign]


def for_run_of(current: ContextVar[Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function, made to run with `thread_of` set to the run that this code belongs to."""
    return partial(_call_within, thread_of, _run_of(current), function)


def _run_of(current: ContextVar[Any]) -> str | None:
    return active.run.id if (active := current.get()) else thread_of.get()


def _patch_thread(current: ContextVar[Any]) -> None:
    start = threading.Thread.start

    @wraps(start)
    def start_with_run(thread: Any) -> None:
        if _run_of(current) and "run" not in vars(thread):
            body = for_run_of(current, thread.run)

            def run_once() -> None:
                del thread.run  # or the thread would refer to itself
                body()

            thread.run = run_once
        start(thread)

    threading.Thread.start = start_with_run  # type: ignore[method-assign,assignment]


def _call_within(
    variable: ContextVar[Any], value: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    token = variable.set(value)
    try:
        return function(*args, **kwargs)
    finally:
        variable.reset(token)
