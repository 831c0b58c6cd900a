"""Carries the current span, and no other context, into the tasks of a `ThreadPoolExecutor`."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

patched = False


def patch(current: ContextVar[Any]) -> None:
    """Wrap `ThreadPoolExecutor.submit`, unless that has been done."""
    global patched
    if patched:
        return
    patched = True
    with suppress(RuntimeError):  # once the main thread has ended, Python lets nobody load the pool
        from concurrent.futures import ThreadPoolExecutor

        submit: Callable[..., Any] = ThreadPoolExecutor.submit

        @wraps(submit)
        def submit_with_span(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if (active := current.get()) is None:
                return submit(pool, function, *args, **kwargs)
            return submit(pool, _call_within, current, active, function, args, kwargs)

        ThreadPoolExecutor.submit = submit_with_span  # type: ignore[method-assign]


def _call_within(
    current: ContextVar[Any], active: object, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    token = current.set(active)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)
