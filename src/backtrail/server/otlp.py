"""OTLP/HTTP. A 200 is sent only once the spans are stored."""

from collections.abc import Callable, Iterator
from itertools import groupby
from operator import attrgetter

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from backtrail.ingest.otlp.requests import Received, read_logs, read_traces
from backtrail.server.auth import needs, workspace_of
from backtrail.server.backpressure import UploadRoute, limiter_of
from backtrail.server.errors import PROTOBUF, media_type
from backtrail.trace.raw import RawSpan

JSON = "application/json"
SLICE_SPANS = 2000


def _slices(spans: list[RawSpan]) -> Iterator[list[RawSpan]]:
    """A large request is written in turns, which bounds memory. A run stays whole, as masking learns from
    all of it."""
    taken: list[RawSpan] = []
    for _, run in groupby(sorted(spans, key=attrgetter("run")), attrgetter("run")):
        taken += run
        if len(taken) >= SLICE_SPANS:
            yield taken
            taken = []
    if taken:
        yield taken


def _receiver(
    path: str,
    read: Callable[..., Received],
    reply_type: type[ExportTraceServiceResponse | ExportLogsServiceResponse],
    rejected_field: str,
) -> Route:
    @needs("writer")
    async def receive(request: Request) -> Response:
        encoding = media_type(request)
        if encoding not in (PROTOBUF, JSON):
            raise HTTPException(415, f"Send OTLP with the Content-Type {PROTOBUF} or {JSON}.")

        def store(body: bytes) -> Response:
            reply = reply_type()
            if body:
                received = read(body, json=encoding == JSON)
                for spans in _slices(received.spans):
                    workspace_of(request).pipeline.write(spans)
                if received.rejected:
                    setattr(reply.partial_success, rejected_field, received.rejected)
                    reply.partial_success.error_message = received.why
            if encoding == PROTOBUF:
                return Response(reply.SerializeToString(), media_type=PROTOBUF)
            from google.protobuf.json_format import MessageToJson

            return Response(MessageToJson(reply, indent=None), media_type=JSON)

        return await limiter_of(request).take(request, store)

    return UploadRoute(path, receive)


ROUTES = [
    _receiver("/v1/traces", read_traces, ExportTraceServiceResponse, "rejected_spans"),
    _receiver("/v1/logs", read_logs, ExportLogsServiceResponse, "rejected_log_records"),
]
