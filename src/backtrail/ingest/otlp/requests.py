"""OTLP requests as raw spans. One bad span is counted and left out; a bad request raises."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from backtrail.errors import BacktrailError, TooLarge
from backtrail.ingest.conventions.genai_events import log_event
from backtrail.ingest.mapping import to_raw
from backtrail.ingest.otlp import json_encoding, protobuf_encoding
from backtrail.ingest.span_data import Attributes, OtelSpanData, Unreadable
from backtrail.llm.messages import MAX_JSON_VALUES, has_too_many_values
from backtrail.trace.raw import RawSpan
from backtrail.trace.repair import derived_id

MAX_SPANS = 100_000  # or log records, in one request


class Received(Struct):
    spans: list[RawSpan] = []
    rejected: int = 0
    why: str = ""  # for the first one that was rejected

    def reject(self, what: str, error: Unreadable) -> None:
        self.rejected += 1
        self.why = self.why or f"{what} was left out: {error}"


def read_traces(body: bytes, *, json: bool) -> Received:
    received = Received()
    read_span = json_encoding.span if json else protobuf_encoding.span
    for resource, encoded_spans in _groups(body, json=json, logs=False):
        for encoded in encoded_spans:
            try:
                received.spans.append(to_raw(read_span(encoded, resource)))
            except Unreadable as error:
                received.reject("a span", error)
    return received


def read_logs(body: bytes, *, json: bool) -> Received:
    """GenAI events become one child of the span that they describe. Other log records are not kept."""
    received = Received()
    read_log = json_encoding.log if json else protobuf_encoding.log
    calls: dict[tuple[str, str], OtelSpanData] = {}
    for resource, records in _groups(body, json=json, logs=True):
        for encoded in records:
            try:
                trace, span, time, name, attributes, content = read_log(encoded)
                if event := log_event(name, attributes, content):
                    if (trace, span) not in calls:
                        calls[trace, span] = _content_span(trace, span, time, resource)
                    calls[trace, span].events.append(event)
            except Unreadable as error:
                received.reject("a log record", error)
    for call in calls.values():
        # A call's records can be split over two requests, and then neither part may replace the other.
        call.id = derived_id(call.parent, call.start_ns, [name for name, _ in call.events])
        try:
            received.spans.append(to_raw(call, instrumentation="log"))
        except Unreadable as error:
            received.reject("a log record", error)
    return received


def _content_span(trace: str, span: str, time: int, resource: Attributes) -> OtelSpanData:
    return OtelSpanData(trace=trace, id=span, parent=span, name="messages", start_ns=time, resource=resource)


def _groups(body: bytes, *, json: bool, logs: bool) -> Iterator[tuple[Attributes, Iterable[Any]]]:
    cure = "Send smaller batches (OTEL_BSP_MAX_EXPORT_BATCH_SIZE)."
    if has_too_many_values(body) if json else protobuf_encoding.has_more_fields_than(MAX_JSON_VALUES, body):
        raise TooLarge(f"The request has over {MAX_JSON_VALUES:,} values. {cure}")
    count = 0
    try:
        for resource, items in (
            json_encoding.groups(body, logs=logs) if json else protobuf_encoding.groups(body)
        ):
            count += len(items) or 1  # empty groups take time too
            if count > MAX_SPANS:
                raise TooLarge(f"The request has over {MAX_SPANS:,} spans or log records. {cure}")
            yield resource, items
    except Unreadable as error:
        raise BacktrailError(
            f"The request cannot be read: {error}. Send OTLP/HTTP, with the content type of its encoding."
        ) from error
