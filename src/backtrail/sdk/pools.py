"""A thread pool copies no context, so the current frame is carried across `submit`. Nothing else is."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from typing import Any

from backtrail.sdk.frame import Frame, current

_submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit


@wraps(_submit)
def _submit_with_frame(
    pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Future[Any]:
    frame = current.get()
    if frame is None:
        return _submit(pool, function, *args, **kwargs)
    return _submit(pool, _within, frame, function, args, kwargs)


def _within(frame: Frame, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = current.set(frame)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)


ThreadPoolExecutor.submit = _submit_with_frame  # type: ignore[method-assign,assignment]
