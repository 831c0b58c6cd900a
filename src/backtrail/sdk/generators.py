"""Keeps a span current and open while a coroutine runs or a generator is iterated."""

import sys
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from contextlib import nullcontext
from types import AsyncGeneratorType
from typing import Any

from backtrail.sdk import guard, runtime
from backtrail.sdk.span import ActiveSpan, current
from backtrail.streamed_text import GrowingText
from backtrail.trace.values import snapshot

Begin = Callable[[tuple[Any, ...], dict[str, Any]], Awaitable[tuple[ActiveSpan | None, Any]]]

_MAX_BYTES = 8 * 2**20  # of an endless generator's items
_ITEM_BYTES = 40


def wrap_generator(trace: Callable[[ActiveSpan, Any], Any], active: ActiveSpan, source: Any) -> Any:
    """Return `trace(active, source)`, and end the span even if that is dropped before it starts."""
    wrapper = trace(active, source)
    weakref.finalize(wrapper, _cancel_if_unread, active).atexit = False
    return wrapper


def _cancel_if_unread(active: ActiveSpan) -> None:
    if not active.iterated:
        active.fail(GeneratorExit())


async def trace_coroutine(active: ActiveSpan, awaitable: Awaitable[Any]) -> Any:
    active.iterated = True
    outer = current.get()
    current.set(active)
    try:
        result = await awaitable
    except BaseException as error:
        active.fail(error)
        raise
    finally:
        current.set(outer)  # not a reset: a coroutine that is collected closes in another context
    active.finish(result)
    return result


class Iteration:
    """Collects what a generator yields. Its span is current only while the generator itself runs."""

    def __init__(self, active: ActiveSpan) -> None:
        active.iterated = True
        self._active = active
        self._inner: ActiveSpan | None = active  # a step inside the generator may stay open across a yield
        self._outer: ActiveSpan | None = None
        self._items: list[bytes] = []
        # A model or a run that yields only text has that text for its output.
        self._text = GrowingText() if active.span.kind in ("model", "run") else None
        self._size = 0
        self._lossy = False
        self._so_far: Any = bytearray(b"[]")

    def __enter__(self) -> None:
        self._outer = current.get()
        current.set(self._inner)

    def __exit__(self, *_: object) -> None:
        self._inner = current.get()
        current.set(self._outer)

    def keep(self, item: Any) -> Any:
        if self._size < _MAX_BYTES:
            kept = self._active.streamed(item)
            is_response = type(kept) is bytes and self._active.span.kind == "run"
            data, lossy = snapshot(kept.decode(errors="replace") if is_response else kept, budget=_MAX_BYTES)
            if self._active.span.confidential:
                data = self._active.confidential_reply(kept, data)
                self._offer_for_masking(data)
            self._add(data)
            self._lossy |= lossy or self._size >= _MAX_BYTES
        else:
            self._active.withhold_later_values()
        return item

    def _add(self, data: bytes) -> None:
        if text := self._text:
            if data.startswith(b'"'):
                text.add(data[1:-1].decode())
                self._size = text.length + _ITEM_BYTES * len(text.pieces)
                return
            self._text, self._items = None, [f'"{piece}"'.encode() for piece in text.pieces]
        self._items.append(data)
        self._size += len(data) + _ITEM_BYTES

    def _offer_for_masking(self, item: bytes) -> None:
        """Give the open span the items so far, since the agent may quote them and never read the rest."""
        self._so_far[-1:] = b"%b%b]" % (b"," * (len(self._so_far) > len(b"[]")), item)
        span = self._active.span
        span.output = span.output or self._so_far
        runtime.get().grown.add(span.id)

    @guard.suppress_internal_errors
    def end(self, error: BaseException | None) -> None:
        """End the span. Text that a model or run yielded is joined, and anything else becomes a list."""
        if sys.is_finalizing():  # it was left unread, and nothing can be stored any more
            return
        span = self._active.span
        if span.output is None or span.output is self._so_far:
            if output := self._active.streamed_output():
                span.output, self._lossy = output, self._size >= _MAX_BYTES
            elif self._text:
                span.output = b'"%b"' % "".join(self._text.pieces).encode()
            else:
                span.output = b"[%b]" % b",".join(self._items)
            span.stand_ins += ("output",) * self._lossy
        if error is not None:
            self._active.fail(error)
        else:
            self._active.end("ok")


def trace_generator(active: ActiveSpan, source: Iterator[Any]) -> Generator[Any, Any, Any]:
    iteration = Iteration(active)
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


def anext_as_owner(source: AsyncIterator[Any]) -> Awaitable[Any]:
    """Return `anext(source)` to a wrapper that will close `source` itself.

    An event loop closes each generator that it has seen start. If it saw both, they would collide.
    """
    if type(source) is not AsyncGeneratorType:
        return anext(source)
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=_leave_to_owner)
        return anext(source)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _leave_to_owner(source: object) -> None:
    """Without a finalizer, Python would close a generator that is collected together with its wrapper."""


async def _resume_async(source: Any, sent: Any, thrown: BaseException | None) -> Any:
    if thrown is None:
        return await (anext_as_owner(source) if sent is None else source.asend(sent))
    if isinstance(thrown, GeneratorExit) or not hasattr(source, "athrow"):
        if hasattr(source, "aclose"):
            await source.aclose()
        raise thrown
    return await source.athrow(thrown)


def async_generator_wrapper(begin: Begin) -> Callable[..., AsyncGenerator[Any, Any]]:
    """Return a traced async generator function. It takes `begin`, as there is no async `yield from`."""

    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        active, source = await begin(args, kwargs)
        iteration = Iteration(active) if active else _Unrecorded()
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

    return wrapper


def trace_async_generator(active: ActiveSpan, source: AsyncIterator[Any]) -> AsyncGenerator[Any, Any]:
    async def begun(*_: object) -> tuple[ActiveSpan, AsyncIterator[Any]]:
        return active, source

    return async_generator_wrapper(begun)()


class _Unrecorded(nullcontext[None]):
    def keep(self, item: Any) -> Any:
        return item

    def end(self, error: BaseException | None) -> None:
        pass
