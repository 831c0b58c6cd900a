"""A thread pool copies no context, so the current frame is carried across `submit`. Nothing else is."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from typing import Any

from backtrail.sdk.span import ActiveSpan, current


def _with_frame(submit: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    @wraps(submit)
    def carry(pool: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        frame = current.get()
        if frame is None:
            return submit(pool, function, *args, **kwargs)
        return submit(pool, _within, frame, function, args, kwargs)

    return carry


def _within(
    frame: ActiveSpan, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    token = current.set(frame)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)


with suppress(RuntimeError):  # once the main thread has ended, Python lets nobody load the pool
    from concurrent.futures import ThreadPoolExecutor

    ThreadPoolExecutor.submit = _with_frame(ThreadPoolExecutor.submit)  # type: ignore[method-assign]
