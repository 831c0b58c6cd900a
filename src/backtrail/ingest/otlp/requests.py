"""Converts OTLP requests to raw spans. A bad span is counted and left out, and a bad request raises."""

from itertools import islice, repeat
from typing import Any

from msgspec import Struct

from backtrail.errors import BacktrailError, TooLarge
from backtrail.ingest.conventions.genai_events import log_event
from backtrail.ingest.json_size import MAX_TEXT, count_outside_strings
from backtrail.ingest.mapping import to_raw
from backtrail.ingest.otlp import json_encoding, protobuf_encoding
from backtrail.ingest.span_data import Attributes, OtelSpanData, Unreadable
from backtrail.trace.raw import RawSpan
from backtrail.trace.repair import derived_id

MAX_SPANS = 100_000  # or log records, in one request
MAX_VALUES = 2_000_000
_SEND_LESS = "Send smaller batches (OTEL_BSP_MAX_EXPORT_BATCH_SIZE)."


class Received(Struct):
    """The spans that were read from a request or a record, and the number that could not be."""

    spans: list[RawSpan] = []
    rejected: int = 0
    why: str = ""  # why the first of them was rejected

    def reject(self, what: str, error: Unreadable) -> None:
        self.rejected += 1
        self.why = self.why or f"{what} was left out: {error}"


def read_traces(body: bytes, *, json: bool) -> Received:
    received = Received()
    read_span = json_encoding.span if json else protobuf_encoding.span
    for resource, encoded in _items(body, json=json, logs=False):
        try:
            received.spans.append(to_raw(read_span(_within_limit(encoded), resource)))
        except Unreadable as error:
            received.reject("a span", error)
    return received


def read_logs(body: bytes, *, json: bool) -> Received:
    """Gather the GenAI events of each span into one child of it. Other log records are dropped."""
    received = Received()
    read_log = json_encoding.log if json else protobuf_encoding.log
    calls: dict[tuple[str, str], OtelSpanData] = {}
    for resource, encoded in _items(body, json=json, logs=True):
        try:
            trace, span, time, name, attributes, content = read_log(_within_limit(encoded))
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


def _items(body: bytes, *, json: bool, logs: bool) -> list[tuple[Attributes, Any]]:
    """Return each encoded span or log record with its resource. Raises if the request is past a limit."""
    if _has_too_many_values(body, json):
        raise TooLarge(f"The request has over {MAX_VALUES:,} values. {_SEND_LESS}")
    items: list[tuple[Attributes, Any]] = []
    try:
        groups = json_encoding.groups(body, logs=logs) if json else protobuf_encoding.groups(body)
        for number, (resource, encoded) in enumerate(groups, 1):
            items += zip(repeat(resource), islice(encoded, MAX_SPANS + 1))
            if max(len(items), number) > MAX_SPANS:  # empty groups take time too
                raise TooLarge(f"The request has over {MAX_SPANS:,} spans or log records. {_SEND_LESS}")
    except Unreadable as error:
        raise BacktrailError(
            f"The request cannot be read: {error}. Send OTLP, with the content type of its encoding."
        ) from error
    return items


def _has_too_many_values(body: bytes, json: bool) -> bool:
    if len(body) <= 2 * MAX_VALUES:
        return False
    if not json:
        return protobuf_encoding.count_fields(body) > MAX_VALUES
    return body.count(b",") > MAX_VALUES and count_outside_strings(body, b",")[0] > MAX_VALUES


def _within_limit(encoded: Any) -> Any:
    if len(encoded) > MAX_TEXT:
        raise Unreadable(f"it is larger than {MAX_TEXT >> 20} MiB")
    return encoded
