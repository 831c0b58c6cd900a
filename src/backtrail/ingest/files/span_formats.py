"""Recognises other tracers' records by their shape."""

from collections.abc import Callable
from typing import Any

from backtrail.errors import BacktrailError
from backtrail.ingest.files import jaeger, langfuse, span_lists
from backtrail.ingest.mapping import to_raw
from backtrail.ingest.otlp.requests import Received, read_logs, read_traces
from backtrail.ingest.payloads import to_json
from backtrail.ingest.span_data import OtelSpanData, Unreadable
from backtrail.trace.values import as_dict, objects

Record = dict[str, Any]
Observe = Callable[[Record, Record], OtelSpanData]

# How to know a record, the key of its spans (none if it is one itself), and how to read each.
_FORMATS: tuple[tuple[Callable[[Record], bool], str | None, Observe], ...] = (
    (jaeger.is_trace, "spans", jaeger.observe),
    (langfuse.is_trace, "observations", langfuse.observe),
    (langfuse.is_observation, None, langfuse.observe),
    (span_lists.is_list, "spans", span_lists.observe),
    (span_lists.is_span, None, span_lists.observe),
)


def spans_in(record: Any) -> Received | None:
    """None if the record is in no tracer's format. Raises `Unreadable`."""
    try:
        return _protobuf(record) if type(record) is bytes else _json(as_dict(record))
    except BacktrailError as error:
        raise Unreadable(error.__cause__ or error) from None


def _protobuf(body: bytes) -> Received:
    """Nothing in a request says whether it holds spans or log records."""
    traces = read_traces(body, json=False)
    logs = traces if traces.spans else read_logs(body, json=False)
    return logs if logs.spans else traces


def _json(record: Record) -> Received | None:
    if "resourceSpans" in record:
        return read_traces(to_json(record), json=True)
    if "batches" in record:  # Tempo
        return read_traces(to_json({"resourceSpans": record["batches"]}), json=True)
    if "resourceLogs" in record:
        return read_logs(to_json(record), json=True)
    for recognises, key, observe in _FORMATS:
        if recognises(record):
            return _read(objects(record[key]), record, observe) if key else _read([record], {}, observe)
    return None


def _read(spans: list[Record], holder: Record, observe: Observe) -> Received:
    received = Received()
    for span in spans:
        try:
            received.spans.append(to_raw(observe(span, holder)))
        except Unreadable as error:
            received.reject("a span", error)
    return received
