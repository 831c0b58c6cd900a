"""Keeping a frame current and open while a coroutine runs or a generator is iterated."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import nullcontext
from typing import Any

from backtrail.sdk import guard
from backtrail.sdk.span import ActiveSpan, current
from backtrail.trace.values import snapshot

Begin = Callable[[tuple[Any, ...], dict[str, Any]], Awaitable[tuple[ActiveSpan | None, Any]]]

_MOST_BYTES = 8 * 2**20  # of an endless generator's items


def wrap_generator(follow: Callable[[ActiveSpan, Any], Any], frame: ActiveSpan, source: Any) -> Any:
    """A follower that is dropped before its first turn runs none of its code, yet its frame must end."""
    follower = follow(frame, source)
    weakref.finalize(follower, _cancel_if_unread, frame).atexit = False
    return follower


def _cancel_if_unread(frame: ActiveSpan) -> None:
    if not frame.iterated:
        frame.fail(GeneratorExit())


async def trace_coroutine(frame: ActiveSpan, awaitable: Awaitable[Any]) -> Any:
    frame.iterated = True
    outer = current.get()
    current.set(frame)
    try:
        result = await awaitable
    except BaseException as error:
        frame.fail(error)
        raise
    finally:
        current.set(outer)  # not a reset: a coroutine that is collected closes in another context
    frame.finish(result)
    return result


class Iteration:
    """One generator's turns. Between them, the consumer's own frame is current again."""

    def __init__(self, frame: ActiveSpan) -> None:
        frame.iterated = True
        self._frame = frame
        self._inner: ActiveSpan | None = frame  # a step inside the generator may stay open across a yield
        self._outer: ActiveSpan | None = None
        self._items: list[bytes] = []
        self._size = 0
        self._stand_in = False

    def __enter__(self) -> None:
        self._outer = current.get()
        current.set(self._inner)

    def __exit__(self, *_: object) -> None:
        self._inner = current.get()
        current.set(self._outer)

    def keep(self, item: Any) -> Any:
        if self._size < _MOST_BYTES:
            is_response = type(item) is bytes and self._frame.span.kind == "run"
            data, stand_in = snapshot(item.decode(errors="replace") if is_response else item)
            self._items.append(data)
            self._size += len(data) + 40
            self._stand_in |= stand_in or self._size >= _MOST_BYTES
        return item

    @guard.suppress_internal_errors
    def end(self, error: BaseException | None) -> None:
        """A model's or a run's pieces of text are one text; all else is a list of what was yielded."""
        span, items = self._frame.span, self._items
        if span.output is None:
            if span.kind in ("model", "run") and all(item.startswith(b'"') for item in items):
                span.output = b'"%b"' % b"".join(item[1:-1] for item in items)
            else:
                span.output = b"[%b]" % b",".join(items)
            span.stand_ins += ("output",) * self._stand_in
        if error is not None:
            self._frame.fail(error)
        else:
            self._frame.end("ok")


def trace_generator(frame: ActiveSpan, source: Iterator[Any]) -> Generator[Any, Any, Any]:
    iteration = Iteration(frame)
    sent: Any = None
    thrown: BaseException | None = None
    while True:
        try:
            with iteration:
                item = _resume(source, sent, thrown)
        except StopIteration as stop:
            iteration.end(None)
            return stop.value
        except BaseException as error:
            iteration.end(error)
            raise
        try:
            sent, thrown = (yield iteration.keep(item)), None
        except BaseException as error:
            thrown = error


def _resume(source: Any, sent: Any, thrown: BaseException | None) -> Any:
    if thrown is None:
        return next(source) if sent is None else source.send(sent)
    if isinstance(thrown, GeneratorExit) or not hasattr(source, "throw"):
        if hasattr(source, "close"):
            source.close()
        raise thrown
    return source.throw(thrown)


async def _resume_async(source: Any, sent: Any, thrown: BaseException | None) -> Any:
    if thrown is None:
        return await (anext(source) if sent is None else source.asend(sent))
    if isinstance(thrown, GeneratorExit) or not hasattr(source, "athrow"):
        if hasattr(source, "aclose"):
            await source.aclose()
        raise thrown
    return await source.athrow(thrown)


def async_generator_wrapper(begin: Begin) -> Callable[..., AsyncGenerator[Any, Any]]:
    """An async generator function. It takes `begin` because no async generator can delegate to another."""

    async def follow(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        frame, source = await begin(args, kwargs)
        iteration = Iteration(frame) if frame else _Unrecorded()
        sent: Any = None
        thrown: BaseException | None = None
        while True:
            try:
                with iteration:
                    item = await _resume_async(source, sent, thrown)
            except StopAsyncIteration:
                iteration.end(None)
                return
            except BaseException as error:
                iteration.end(error)
                raise
            try:
                sent, thrown = (yield iteration.keep(item)), None
            except BaseException as error:
                thrown = error

    return follow


def trace_async_generator(frame: ActiveSpan, source: AsyncIterator[Any]) -> AsyncGenerator[Any, Any]:
    async def begun(*_: object) -> tuple[ActiveSpan, AsyncIterator[Any]]:
        return frame, source

    return async_generator_wrapper(begun)()


class _Unrecorded(nullcontext[None]):
    def keep(self, item: Any) -> Any:
        return item

    def end(self, error: BaseException | None) -> None:
        pass
