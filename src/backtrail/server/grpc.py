"""Receives OTLP over gRPC. Each call goes to its HTTP route, so both have the same tokens and limits."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

import grpc
from google.rpc.status_pb2 import Status
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message

from backtrail.errors import BacktrailError
from backtrail.server.backpressure import UploadLimiter, too_large
from backtrail.server.decompression import MAX_BODY
from backtrail.server.errors import PROTOBUF

Context = grpc.aio.ServicerContext[bytes, bytes]

_PATHS = {
    "opentelemetry.proto.collector.trace.v1.TraceService": "/v1/traces",
    "opentelemetry.proto.collector.logs.v1.LogsService": "/v1/logs",
    "opentelemetry.proto.collector.metrics.v1.MetricsService": "/v1/metrics",
}
# Exporters retry UNAVAILABLE, and RESOURCE_EXHAUSTED only if it comes with a delay.
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_BODY),
    ("grpc.per_message_decompression", 0),  # the HTTP route decompresses, within its limits
    ("grpc.http2.bdp_probe", 0),  # or each waiting call would buffer megabytes before it is read
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
)


class GrpcServer:
    """Listens for OTLP over gRPC. Use it on the event loop that serves `app`."""

    def __init__(self, app: ASGIApp, limiter: UploadLimiter) -> None:
        self._app = app
        self._limiter = limiter

    async def start(self, host: str, port: int) -> str:
        """Start listening, and return the address with the port that was taken."""
        self._server = grpc.aio.server(options=_OPTIONS)
        for service, path in _PATHS.items():
            # As a stream, a call reaches us before its message is read, so its token is checked first.
            export: Any = grpc.stream_unary_rpc_method_handler(partial(self._export, path))
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service, {"Export": export})]
            )
        name = f"[{host}]" if ":" in host else host
        try:
            port = self._server.add_insecure_port(f"{name}:{port}")
        except RuntimeError:
            raise BacktrailError(
                f"Cannot listen for gRPC on {host} port {port}. Choose another with --grpc-port."
            ) from None
        await self._server.start()
        return f"{name}:{port}"

    async def stop(self, grace_seconds: float) -> None:
        await self._server.stop(grace_seconds)

    async def _export(self, path: str, _: AsyncIterator[bytes], context: Context) -> bytes:
        status, reply = 0, b""

        async def receive() -> Message:
            if status:  # refused before it was read
                return {"type": "http.disconnect"}
            return {"type": "http.request", "body": await self._read(context)}

        async def send(message: Message) -> None:
            nonlocal status, reply
            status = message.get("status", status)
            reply += message.get("body", b"")

        # gRPC cancels this task when it ends the call, but the route must still finish its counting.
        await asyncio.shield(self._app(_scope(path, context), receive, send))
        if status != 200:
            await context.abort(
                _CODES.get(status, grpc.StatusCode.INTERNAL), Status.FromString(reply).message
            )
        return reply

    async def _read(self, context: Context) -> bytes:
        async with self._limiter.room_for_any_body():  # gRPC holds three copies of a message while it reads
            message = await context.read()
        if isinstance(message, bytes):
            return message
        # gRPC does not say why there is no message. Unless the time ran out, it refused one as too large.
        raise ClientDisconnect() if context.time_remaining() == 0 else too_large()


def _scope(path: str, context: Context) -> dict[str, Any]:
    """Return the HTTP request that a call stands for.

    Browsers cannot speak gRPC, so the check of the host name that protects against them is not needed.
    """
    headers = {
        name: value
        for name, value in context.invocation_metadata() or ()
        if name in ("authorization", "forwarded", "x-forwarded-for") and isinstance(value, str)
    }
    headers |= {"host": "localhost", "content-type": PROTOBUF}
    return {
        "type": "http",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
    }
