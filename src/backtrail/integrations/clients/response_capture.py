"""Keeping a copy of a response's body as its caller reads it. Nothing is parsed until the end."""

import atexit
import re
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

Ending = Callable[[list[bytes], BaseException | None], None]
"""Takes what was read, and `GeneratorExit` where the caller stopped before the end."""

_AFTER_EVENT = re.compile(rb"(?<=\n\n)|(?<=\r\n\r\n)")
_unfinished: "set[_CapturingStream]" = set()


def capture_response(response: Any, ending: Ending) -> None:
    if hasattr(response, "_content") and not _is_event_stream(response):
        ending([response.content], None)
        return
    listener = _CapturingStream(ending, by_event=_is_event_stream(response))
    response.iter_bytes = partial(listener.read, response.iter_bytes)
    response.aiter_bytes = partial(listener.aread, response.aiter_bytes)
    response.close = partial(listener.close, response.close)
    response.aclose = partial(listener.close, response.aclose)
    weakref.finalize(response, listener.end, GeneratorExit()).atexit = False


def _is_event_stream(response: Any) -> bool:
    return "event-stream" in response.headers.get("content-type", "")


class _CapturingStream:
    def __init__(self, ending: Ending, *, by_event: bool) -> None:
        self._ending: Ending | None = ending
        self._by_event = by_event
        self._pieces: list[bytes] = []
        self._reading = False  # a response closes itself at its end, and on a failure
        _unfinished.add(self)

    def read(self, source: Callable[..., Iterator[bytes]], chunk_size: int | None = None) -> Iterator[bytes]:
        with self:
            for chunk in source(chunk_size):
                self._reading = False
                for piece in self._split(chunk, chunk_size):
                    self._pieces.append(piece)
                    yield piece
                self._reading = True

    async def aread(
        self, source: Callable[..., AsyncGenerator[bytes, None]], chunk_size: int | None = None
    ) -> AsyncIterator[bytes]:
        async with aclosing(source(chunk_size)) as chunks:
            with self:
                async for chunk in chunks:
                    self._reading = False
                    for piece in self._split(chunk, chunk_size):
                        self._pieces.append(piece)
                        yield piece
                    self._reading = True

    def close(self, close: Callable[[], Any]) -> Any:
        if not self._reading:
            self.end(GeneratorExit())
        return close()

    def end(self, error: BaseException | None) -> None:
        ending, self._ending = self._ending, None
        if ending:
            _unfinished.discard(self)
            pieces, self._pieces = self._pieces, []
            ending(pieces, error)

    def _split(self, chunk: bytes, size: int | None) -> Sequence[bytes]:
        """Event by event, so that the record holds what the caller saw and not what had arrived."""
        if self._by_event and size is None and chunk.count(b"data:") > 1:
            return list(filter(None, _AFTER_EVENT.split(chunk)))
        return (chunk,)

    def __enter__(self) -> None:
        self._reading = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)


@atexit.register  # after the writer's, so it runs before that
def _cancel_unfinished() -> None:
    for listener in _unfinished.copy():
        listener.end(GeneratorExit())
