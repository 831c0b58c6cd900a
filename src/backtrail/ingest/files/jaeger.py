"""Reads a trace from Jaeger's API or its "Download JSON"."""

from typing import Any

from backtrail.ingest.conventions.attributes import text
from backtrail.ingest.files.spans import read_spans
from backtrail.ingest.mapping import to_raw
from backtrail.ingest.otlp.requests import Received
from backtrail.ingest.span_data import Attributes, OtelSpanData, hex_id, nanoseconds
from backtrail.trace.values import as_dict, objects


def matches(record: dict[str, Any]) -> bool:
    return any("spanID" in span for span in objects(record.get("spans"))[:1])


def read(trace: dict[str, Any]) -> Received:
    return read_spans(objects(trace["spans"]), lambda span: to_raw(_span_data(span, trace)))


def _span_data(span: dict[str, Any], trace: dict[str, Any]) -> OtelSpanData:
    tags = _tags(span.get("tags"))
    process = as_dict(
        span.get("process") or as_dict(trace.get("processes")).get(text(span.get("processID")) or "")
    )
    parents = sorted(objects(span.get("references")), key=lambda link: link.get("refType") != "CHILD_OF")
    parent = next(
        (link.get("spanID") for link in parents if link.get("traceID") == span.get("traceID")), None
    )
    start = nanoseconds(span.get("startTime"), 1000)
    logs = [_tags(log.get("fields")) for log in objects(span.get("logs"))]
    return OtelSpanData(
        trace=_id(span.get("traceID"), 32),
        id=_id(span.get("spanID"), 16),
        parent=_id(parent or span.get("parentSpanID"), 16),
        name=text(span.get("operationName")) or "",
        start_ns=start,
        end_ns=start + nanoseconds(span.get("duration"), 1000),
        failed=tags.pop("error", None) in (True, "true") or tags.get("otel.status_code") == "ERROR",
        status_message=text(tags.get("otel.status_description")) or "",
        is_entry=tags.get("span.kind") in ("server", "consumer"),
        attributes=tags,
        events=[(text(log.get("event")) or "", log) for log in logs],
        resource=_tags(process.get("tags")) | {"service.name": process.get("serviceName")},
    )


def _tags(tags: Any) -> Attributes:
    return {str(tag.get("key")): tag.get("value") for tag in objects(tags)}


def _id(written: Any, digits: int) -> str:
    return hex_id(written, digits).zfill(digits)  # Jaeger drops leading zeros
