"""Takes in large bodies within a fixed amount of memory, and turns overload into a quick refusal."""

import asyncio
import gzip
import io
import sys
import threading
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import IO, Any, TypeVar, cast

import zstandard
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route

from backtrail.errors import BacktrailError, StoreUnavailable, TooLarge
from backtrail.server.errors import Overloaded

T = TypeVar("T")

MAX_BODY = 32 * 2**20  # as sent, and again once unpacked
MAX_HELD = 48 * 2**20  # of all the bodies that are arriving, waiting or being stored
LARGE_BODY = 4 * 2**20  # decoded, a body takes many times its size, so these take turns
WORKERS = 2  # one masks while the other waits for the disk; more would only share the interpreter
WAIT_SECONDS = 4  # exporters give up after ten, and need time for a second try
UPLOAD_SECONDS = 60

_UNPACKERS: dict[str, Callable[[bytes], IO[bytes] | gzip.GzipFile]] = {
    "gzip": lambda packed: gzip.GzipFile(fileobj=io.BytesIO(packed)),
    "deflate": lambda packed: io.BytesIO(_inflate(packed)),
    "zstd": lambda packed: zstandard.ZstdDecompressor(max_window_size=MAX_BODY).stream_reader(
        packed, read_across_frames=True
    ),
}


def _too_large() -> TooLarge:
    return TooLarge(f"The body is over the limit of {MAX_BODY >> 20} MiB, unpacked. Send smaller batches.")


def _overloaded() -> Overloaded:
    return Overloaded("The server has more to store than it can take. Send this again shortly.")


class UploadRoute(Route):
    """Lifts the application's small limit on bodies. Its endpoint must read through `UploadLimiter`."""

    def __init__(self, path: str, endpoint: Callable[..., Any]) -> None:
        super().__init__(path, endpoint, methods=["POST"], max_body_size=sys.maxsize)


class UploadLimiter:
    """Its counters are touched on the event loop alone."""

    def __init__(self) -> None:
        self.held = 0
        self.outcomes = {"stored": 0, "deferred": 0, "refused": 0}
        self._free_workers = asyncio.Semaphore(WORKERS)
        self._one_large_body = threading.Lock()
        self._workers = ThreadPoolExecutor(WORKERS, "backtrail-intake")

    async def take(self, request: Request, store: Callable[[bytes], T]) -> T:
        """Gives the unpacked body to `store`, in a worker's thread."""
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

    async def _take(self, request: Request, store: Callable[[bytes], T]) -> T:
        encoding = request.headers.get("content-encoding", "").strip().lower()
        if encoding not in ("", "identity", *_UNPACKERS):
            raise HTTPException(415, "That Content-Encoding is not read here. Use gzip or none.")
        if int(request.headers.get("content-length", 0)) > MAX_BODY:
            raise _too_large()
        body = io.BytesIO()
        try:
            await self._receive(request, body)
            return await self._work(lambda: self._store(_unpack(body.getvalue(), encoding), store))
        finally:
            self.held -= body.tell()

    async def _receive(self, request: Request, body: io.BytesIO) -> None:
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    if body.tell() + len(chunk) > MAX_BODY:
                        raise _too_large()
                    if self.held + len(chunk) > MAX_HELD:
                        raise _overloaded()
                    self.held += body.write(chunk)
        except TimeoutError:
            raise HTTPException(408, f"The body took over {UPLOAD_SECONDS} seconds to arrive.") from None

    async def _work(self, job: Callable[[], T]) -> T:
        try:
            await asyncio.wait_for(self._free_workers.acquire(), WAIT_SECONDS)
        except TimeoutError:
            raise _overloaded() from None
        try:
            return await asyncio.get_running_loop().run_in_executor(self._workers, job)
        finally:
            self._free_workers.release()

    def _store(self, body: bytes, store: Callable[[bytes], T]) -> T:
        try:
            with self._one_large_body if len(body) > LARGE_BODY else nullcontext():
                return store(body)
        except MemoryError:
            raise TooLarge("The body needs more memory than the server has. Send smaller batches.") from None

    def close(self) -> None:
        self._workers.shutdown()


def limiter_of(request: Request) -> UploadLimiter:
    return cast(UploadLimiter, request.app.state.admission)


def _inflate(packed: bytes) -> bytes:
    """Up to one byte over the limit."""
    inflater = zlib.decompressobj()
    plain = inflater.decompress(packed, MAX_BODY + 1)
    if not inflater.eof and len(plain) <= MAX_BODY:
        raise EOFError
    return plain


def _unpack(body: bytes, encoding: str) -> bytes:
    if encoding not in _UNPACKERS:
        return body
    plain = io.BytesIO()
    try:
        with _UNPACKERS[encoding](body) as reader:
            while chunk := reader.read(2**18):
                if plain.tell() + len(chunk) > MAX_BODY:
                    raise _too_large()
                plain.write(chunk)
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise BacktrailError(f"The body is not valid {encoding}. Check its Content-Encoding.") from None
    return plain.getvalue()
