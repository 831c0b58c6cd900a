"""Receives large request bodies within a fixed amount of memory, and refuses quickly when overloaded."""

import asyncio
import io
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar, cast

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from backtrail.errors import Overloaded, StoreUnavailable, TooLarge
from backtrail.server.body_limit import OWN_LIMIT
from backtrail.server.decompression import (
    DECOMPRESSORS,
    LARGE_BODY,
    MAX_BODY,
    decompressed,
    sniffed_encoding,
)

T = TypeVar("T")
MAX_HELD = 80 * 2**20  # the total of the bodies that are arriving, waiting or being stored
WAIT_SECONDS = 4  # exporters give up after ten, and need time for a second try
UPLOAD_SECONDS = 60
_POLL_SECONDS = 0.02


def too_large() -> TooLarge:
    return TooLarge(
        f"The body is over the limit of {MAX_BODY >> 20} MiB, uncompressed. Send smaller batches."
    )


def overloaded() -> Overloaded:
    return Overloaded("The server is overloaded. Send this request again shortly.")


class UploadRoute(Route):
    """A route without the usual limit on a body's size. Its endpoint must read through `UploadLimiter`."""

    def __init__(self, path: str, endpoint: Callable[..., Any]) -> None:
        super().__init__(path, endpoint, methods=["POST"])

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[OWN_LIMIT] = True
        await super().handle(scope, receive, send)


class UploadLimiter:
    """Limits the size of uploads and how many are handled at once. Only the event loop may use it."""

    def __init__(self, processes: int = 1) -> None:
        workers = processes + 1  # so that a body is ready when a process becomes free
        self.held = 0
        self.outcomes = {"stored": 0, "deferred": 0, "refused": 0}
        self._free_workers = asyncio.Semaphore(workers)
        self._one_large_body = threading.Lock()
        self._one_blind_read = asyncio.Lock()
        self._workers = ThreadPoolExecutor(workers, "backtrail-ingest")

    async def take(self, request: Request, store: Callable[[io.BytesIO], T]) -> T:
        """Receive the body, and call `store` with it, uncompressed, in a thread. Closing it frees it."""
        outcome = "refused"
        try:
            stored = await self._take(request, store)
            outcome = "stored"
            return stored
        except StoreUnavailable:
            outcome = "deferred"
            raise
        finally:
            self.outcomes[outcome] += 1

    async def _take(self, request: Request, store: Callable[[io.BytesIO], T]) -> T:
        encoding = request.headers.get("content-encoding", "").strip().lower()
        if encoding not in ("", "identity", *DECOMPRESSORS):
            raise HTTPException(
                415, "This Content-Encoding is not supported. Use gzip, deflate, zstd or none."
            )
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise too_large()
        body = io.BytesIO()
        try:
            await self._receive(request, body)
            return await self._work(lambda: self._store(body, encoding, store))
        finally:
            self.held -= body.tell()

    async def _receive(self, request: Request, body: io.BytesIO) -> None:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    if body.tell() + len(chunk) > MAX_BODY:
                        raise too_large()
                    if self.held + len(chunk) > MAX_HELD:
                        raise overloaded()
                    self.held += body.write(chunk)
        except TimeoutError:
            raise HTTPException(408, f"The body took over {UPLOAD_SECONDS} seconds to arrive.") from None

    async def _work(self, job: Callable[[], T]) -> T:
        try:
            await asyncio.wait_for(self._free_workers.acquire(), WAIT_SECONDS)
        except TimeoutError:
            raise overloaded() from None
        try:
            return await asyncio.get_running_loop().run_in_executor(self._workers, job)
        finally:
            self._free_workers.release()

    def _store(self, body: io.BytesIO, encoding: str, store: Callable[[io.BytesIO], T]) -> T:
        encoding = encoding or sniffed_encoding(body.getvalue())
        try:
            if plain := _unpacked(body, encoding, LARGE_BODY):
                return store(plain)
            with self._one_large_body:
                if not (plain := _unpacked(body, encoding, MAX_BODY)):
                    raise too_large()
                return store(plain)
        except MemoryError:
            raise TooLarge("The body needs more memory than the server has. Send smaller batches.") from None

    @asynccontextmanager
    async def room_for_any_body(self) -> AsyncIterator[None]:
        """Wait until no large body is in memory, for a reader that cannot know a body's size in advance."""
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(WAIT_SECONDS):
                    await stack.enter_async_context(self._one_blind_read)
                    while self.held > MAX_HELD - MAX_BODY or not self._one_large_body.acquire(blocking=False):
                        await asyncio.sleep(_POLL_SECONDS)
            except TimeoutError:
                raise overloaded() from None
            stack.callback(self._one_large_body.release)
            yield

    def close(self) -> None:
        self._workers.shutdown()


def _unpacked(body: io.BytesIO, encoding: str, limit: int) -> io.BytesIO | None:
    """Move the content of `body` to a new buffer, uncompressed, unless it is over the limit."""
    if (plain := decompressed(body.getvalue(), encoding, limit)) is None:
        return None
    body.truncate(0)
    return io.BytesIO(plain)


def limiter_of(request: Request) -> UploadLimiter:
    return cast(UploadLimiter, request.app.state.admission)
