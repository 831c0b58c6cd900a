"""Receives large request bodies within a fixed amount of memory, and refuses quickly when overloaded."""

import asyncio
import gzip
import io
import threading
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import IO, Any, TypeVar, cast

import zstandard
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from backtrail.errors import BacktrailError, StoreUnavailable, TooLarge
from backtrail.server.body_limit import OWN_LIMIT
from backtrail.server.errors import Overloaded

T = TypeVar("T")
Decode = Callable[[bytes], Any]

MAX_BODY = 64 * 2**20  # as sent, and again once decompressed
MAX_HELD = 80 * 2**20  # the total of the bodies that are arriving, waiting or being stored
LARGE_BODY = 4 * 2**20  # larger bodies are handled one at a time, since decoding multiplies their size
WORKERS = 2  # one masks while the other waits for the disk; more would only share the interpreter
WAIT_SECONDS = 4  # exporters give up after ten, and need time for a second try
UPLOAD_SECONDS = 60
_CHUNK = 2**18
_POLL_SECONDS = 0.02

_DECOMPRESSORS: dict[str, Callable[[bytes], Iterator[bytes]]] = {
    "gzip": lambda packed: _chunks(gzip.GzipFile(fileobj=io.BytesIO(packed))),
    "deflate": lambda packed: _inflated(packed),
    "zstd": lambda packed: _chunks(
        zstandard.ZstdDecompressor(max_window_size=MAX_BODY).stream_reader(packed, read_across_frames=True)
    ),
}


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

    def __init__(self) -> None:
        self.held = 0
        self.outcomes = {"stored": 0, "deferred": 0, "refused": 0}
        self._free_workers = asyncio.Semaphore(WORKERS)
        self._one_large_body = threading.Lock()
        self._one_blind_read = asyncio.Lock()
        self._workers = ThreadPoolExecutor(WORKERS, "backtrail-ingest")

    async def take(self, request: Request, store: Callable[[Any], T], decode: Decode = bytes) -> T:
        """Receive the body, and call `store` in a worker thread with what `decode` makes of it."""
        outcome = "refused"
        try:
            stored = await self._take(request, store, decode)
            outcome = "stored"
            return stored
        except StoreUnavailable:
            outcome = "deferred"
            raise
        finally:
            self.outcomes[outcome] += 1

    async def _take(self, request: Request, store: Callable[[Any], T], decode: Decode) -> T:
        encoding = request.headers.get("content-encoding", "").strip().lower()
        if encoding not in ("", "identity", *_DECOMPRESSORS):
            raise HTTPException(
                415, "This Content-Encoding is not supported. Use gzip, deflate, zstd or none."
            )
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise too_large()
        body = io.BytesIO()
        try:
            await self._receive(request, body)
            return await self._work(lambda: self._store(body, encoding, store, decode))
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

    def _store(self, body: io.BytesIO, encoding: str, store: Callable[[Any], T], decode: Decode) -> T:
        encoding = encoding or _sniffed_encoding(body.getvalue())
        try:
            if (plain := _decompressed(body.getvalue(), encoding, LARGE_BODY)) is not None:
                return store(decode(plain))
            with self._one_large_body:
                if (plain := _decompressed(body.getvalue(), encoding, MAX_BODY)) is None:
                    raise too_large()
                decoded, plain = decode(plain), None
                body.truncate(0)  # storing needs the memory
                return store(decoded)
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


def limiter_of(request: Request) -> UploadLimiter:
    return cast(UploadLimiter, request.app.state.admission)


def _sniffed_encoding(body: bytes) -> str:
    """Return the compression that a body starts like. gRPC hands a message over without saying which."""
    return "gzip" if body.startswith(b"\x1f\x8b") else "deflate" if body.startswith(b"\x78") else ""


def _inflated(packed: bytes) -> Iterator[bytes]:
    inflater, rest = zlib.decompressobj(), io.BytesIO(packed)
    while not inflater.eof:
        more = inflater.unconsumed_tail or rest.read(_CHUNK)
        chunk = inflater.decompress(more, _CHUNK)
        if not (more or chunk):
            raise EOFError
        yield chunk


def _chunks(reader: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    with reader:
        while chunk := reader.read(_CHUNK):
            yield chunk


def _decompressed(body: bytes, encoding: str, limit: int) -> bytes | None:
    """Return the body uncompressed, or None as soon as it turns out longer than `limit`."""
    if encoding not in _DECOMPRESSORS:
        return body if len(body) <= limit else None
    plain = io.BytesIO()
    try:
        for chunk in _DECOMPRESSORS[encoding](body):
            if plain.tell() + len(chunk) > limit:
                return None
            plain.write(chunk)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise BacktrailError(f"The body is not valid {encoding}. Check its Content-Encoding.") from None
    return plain.getvalue()
