"""Reads spans as OpenTelemetry's Python SDK prints them, and flat lists of its span objects."""

from typing import Any

from backtrail.ingest.conventions.attributes import text
from backtrail.ingest.files.spans import read_spans
from backtrail.ingest.mapping import to_raw
from backtrail.ingest.otlp.requests import Received
from backtrail.ingest.span_data import OtelSpanData, hex_id, nanoseconds
from backtrail.trace.values import as_dict, objects

_CONTENT_FIELDS = ("input", "inputs", "output", "outputs", "messages")


def matches(record: dict[str, Any]) -> bool:
    return any(map(_is_span, _spans_of(record)[:1]))


def read(record: dict[str, Any]) -> Received:
    return read_spans(_spans_of(record), lambda span: to_raw(span_data(span, record)))


def _spans_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    return [record] if _is_span(record) else objects(record.get("spans"))


def _is_span(record: dict[str, Any]) -> bool:
    """Without attributes, a span with inputs or outputs is in some other tracer's own format."""
    context = as_dict(record.get("context")) or record
    if "trace_id" not in context or "span_id" not in context:
        return False
    return "attributes" in record or ("start_time" in record and record.keys().isdisjoint(_CONTENT_FIELDS))


def span_data(span: dict[str, Any], record: dict[str, Any]) -> OtelSpanData:
    context = as_dict(span.get("context")) or span
    parent = span.get("parent_id") or span.get("parent_span_id") or as_dict(span.get("parent")).get("span_id")
    status = as_dict(span.get("status")) or span
    resource = as_dict(span.get("resource") or record.get("resource"))
    return OtelSpanData(
        trace=hex_id(context.get("trace_id"), 32),
        id=hex_id(context.get("span_id"), 16),
        parent=hex_id(parent, 16),
        name=text(span.get("name")) or "",
        start_ns=nanoseconds(span.get("start_time") or span.get("start_time_unix_nano")),
        end_ns=nanoseconds(span.get("end_time") or span.get("end_time_unix_nano")),
        attributes=as_dict(span.get("attributes")),
        events=[
            (text(event.get("name") or event.get("event_name")) or "", as_dict(event.get("attributes")))
            for event in objects(span.get("events") or span.get("span_events"))
        ],
        failed=str(status.get("status_code") or status.get("code")).upper().endswith(("ERROR", "2")),
        status_message=text(status.get("description") or status.get("message") or span.get("status_message"))
        or "",
        is_entry=str(span.get("kind")).upper().endswith(("SERVER", "CONSUMER")),
        resource=as_dict(resource.get("attributes")) or resource,
    )
