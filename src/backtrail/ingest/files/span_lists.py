"""Spans as OpenTelemetry's Python SDK prints them, and the flat lists that programs make of its objects."""

from typing import Any

from backtrail.ingest.conventions.attributes import text
from backtrail.ingest.span_data import OtelSpanData, hex_id, nanoseconds
from backtrail.trace.values import as_dict, objects


def is_span(record: dict[str, Any]) -> bool:
    context = as_dict(record.get("context")) or record
    return (
        "trace_id" in context and "span_id" in context and ("attributes" in record or "start_time" in record)
    )


def is_list(record: dict[str, Any]) -> bool:
    return any(map(is_span, objects(record.get("spans"))[:1]))


def observe(span: dict[str, Any], holder: dict[str, Any]) -> OtelSpanData:
    context = as_dict(span.get("context")) or span
    parent = span.get("parent_id") or span.get("parent_span_id") or as_dict(span.get("parent")).get("span_id")
    status = as_dict(span.get("status")) or span
    resource = as_dict(span.get("resource") or holder.get("resource"))
    return OtelSpanData(
        trace=hex_id(context.get("trace_id"), 32),
        id=hex_id(context.get("span_id"), 16),
        parent=hex_id(parent, 16),
        name=text(span.get("name")) or "",
        start_ns=nanoseconds(span.get("start_time")),
        end_ns=nanoseconds(span.get("end_time")),
        attributes=as_dict(span.get("attributes")),
        events=[
            (text(event.get("name") or event.get("event_name")) or "", as_dict(event.get("attributes")))
            for event in objects(span.get("events") or span.get("span_events"))
        ],
        failed=str(status.get("status_code") or status.get("code")).upper().endswith(("ERROR", "2")),
        status_message=text(status.get("description") or status.get("message")) or "",
        is_entry=str(span.get("kind")).upper().endswith(("SERVER", "CONSUMER")),
        resource=as_dict(resource.get("attributes")) or resource,
    )
