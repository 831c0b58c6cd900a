"""Carries the current span, and no other context, into the tasks of a `ThreadPoolExecutor`."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from typing import Any

from backtrail.sdk.span import ActiveSpan, current


def _with_span(submit: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    @wraps(submit)
    def carry(pool: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        active = current.get()
        if active is None:
            return submit(pool, function, *args, **kwargs)
        return submit(pool, _within, active, function, args, kwargs)

    return carry


def _within(
    active: ActiveSpan, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    token = current.set(active)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)


with suppress(RuntimeError):  # once the main thread has ended, Python lets nobody load the pool
    from concurrent.futures import ThreadPoolExecutor

    ThreadPoolExecutor.submit = _with_span(ThreadPoolExecutor.submit)  # type: ignore[method-assign]
