"""Writes masked spans as OTLP JSON, and reads them back.

Other tools read the GenAI attributes. One more attribute holds the whole span, so that nothing is lost.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from backtrail.ingest.conventions.attributes import present
from backtrail.ingest.conventions.native import EXPORTED
from backtrail.ingest.payloads import to_json
from backtrail.ingest.span_data import OtelSpanData, Unreadable
from backtrail.llm.usage import amount, count
from backtrail.trace.raw import UNLISTED_PROVIDER, RawSpan
from backtrail.trace.records import Feedback, Span, SpanFields, Summary
from backtrail.trace.times import to_us
from backtrail.trace.values import as_dict, encode, objects

FEEDBACK = "backtrail.feedback"
_OPERATIONS = {"run": "invoke_agent", "step": "agent_step", "tool": "execute_tool", "model": "chat"}
_COUNTS = (
    "tokens_in",
    "tokens_cached",
    "tokens_cache_write",
    "tokens_out",
    "retries",
    "context_window",
    "order",
)


def resource_spans(run: Summary, spans: Sequence[Span], feedback: Sequence[Feedback]) -> dict[str, Any]:
    resource = {"service.name": run.agent, FEEDBACK: encode(feedback).decode() if feedback else None}
    return {
        "resource": {"attributes": _attributes(resource)},
        "scopeSpans": [{"scope": {"name": "backtrail"}, "spans": [_otlp_span(span) for span in spans]}],
    }


def _otlp_span(span: Span) -> dict[str, Any]:
    start = max(to_us(span.started_at), 0) * 1000 if span.started_at else 0
    attributes = {
        "gen_ai.operation.name": _OPERATIONS.get(span.kind),
        "gen_ai.tool.name": span.name if span.kind == "tool" else None,
        "gen_ai.tool.call.id": span.call_id,
        "gen_ai.request.model": span.requested_model,
        "gen_ai.response.model": span.model,
        "gen_ai.usage.input_tokens": span.tokens_in,
        "gen_ai.usage.cache_read.input_tokens": span.tokens_cached,
        "gen_ai.usage.output_tokens": span.tokens_out,
        "input.value": span.input and span.input.preview,
        "output.value": span.output and span.output.preview,
        EXPORTED: encode(present(**msgspec.to_builtins(span))).decode(),
    }
    problem = span.error.message if span.error else span.rejection.reason if span.rejection else None
    return present(
        traceId=span.run,
        spanId=span.id,
        parentSpanId=span.parent,
        name=span.name,
        kind=1,
        startTimeUnixNano=str(start),
        endTimeUnixNano=str(start and start + round(max(span.duration_s or 0, 0) * 1e9)),
        attributes=_attributes(attributes),
        status=present(code=2, message=problem) if span.status in ("error", "rejected") else {},
    )


def _attributes(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [
        {"key": key, "value": {"intValue": str(value)} if type(value) is int else {"stringValue": value}}
        for key, value in values.items()
        if value is not None
    ]


def feedback_in(record: Any) -> list[Feedback]:
    """Return the feedback in a record of an exported file. The server accepts none this way."""
    written = [
        as_dict(attribute.get("value")).get("stringValue", "")
        for holder in objects(as_dict(record).get("resourceSpans"))
        for attribute in objects(as_dict(holder.get("resource")).get("attributes"))
        if attribute.get("key") == FEEDBACK
    ]
    try:
        return [report for reports in written for report in msgspec.json.decode(reports, type=list[Feedback])]
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError):
        raise Unreadable(f"its {FEEDBACK} attribute was not written by `backtrail export`") from None


def restored(observed: OtelSpanData) -> RawSpan:
    """Restore an exported span as a raw one. It is masked again, since anyone may have written it."""
    try:
        stated = msgspec.json.decode(observed.attributes[EXPORTED], type=dict[str, Any])
        span = msgspec.convert({"name": ""} | stated, Span)
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError):
        raise Unreadable(f"its {EXPORTED} attribute was not written by `backtrail export`") from None
    raw = RawSpan(**{field: getattr(span, field) for field in SpanFields.__struct_fields__})
    raw.run, raw.id, raw.parent = observed.trace, observed.id, observed.parent
    raw.input, raw.output, raw.request, raw.hash_key = span.input, span.output, span.request, span.hash_key
    raw.notes = to_json(span.notes) if span.notes else None
    raw.started_at = observed.started_at
    raw.provider = UNLISTED_PROVIDER  # it was priced when first stored, with details that are not exported
    if any(getattr(raw, field) != count(getattr(raw, field)) for field in _COUNTS) or raw.cost != amount(
        raw.cost
    ):
        raise Unreadable(f"a figure in its {EXPORTED} attribute is out of range")
    if raw.duration_s is not None and amount(abs(raw.duration_s)) is None:
        raw.duration_s = None
    return raw
