"""Reads OTLP records, and holds what the readers of other tracers' spans share."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

import msgspec

from backtrail.errors import BacktrailError
from backtrail.ingest.conventions.attributes import text
from backtrail.ingest.exported import FEEDBACK, feedback_in
from backtrail.ingest.files.conversations import model_fields
from backtrail.ingest.files.records import OtlpBody
from backtrail.ingest.mapping import to_raw
from backtrail.ingest.otlp.requests import Received, read_logs, read_traces
from backtrail.ingest.payloads import to_json
from backtrail.ingest.span_data import OtelSpanData, Unreadable
from backtrail.llm.messages import is_history
from backtrail.llm.usage import read_usage
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Feedback
from backtrail.trace.repair import derived_id
from backtrail.trace.values import as_dict

_PROMPT_FIELDS = ("messages", "input", "contents", "prompt", "prompts")


class _ResourceOnly(TypedDict, total=False):
    resource: Any


class _Resources(TypedDict, total=False):
    resourceSpans: list[_ResourceOnly]


def is_otlp(record: Any) -> bool:
    if type(record) is OtlpBody:
        return True
    fields = as_dict(record)
    if type(batches := fields.get("batches")) is list:  # Tempo
        return all(any(key.endswith("Spans") for key in as_dict(batch)) for batch in batches[:1])
    return "resourceSpans" in fields or "resourceLogs" in fields


def read_otlp(record: OtlpBody | dict[str, Any]) -> list[Received | Feedback]:
    """Return the spans of a request, and the feedback in it if `backtrail export` wrote it."""
    if isinstance(record, dict):
        request = {"resourceSpans": record["batches"]} if "batches" in record else record
        record = OtlpBody(to_json(request), is_json=True)
    try:
        received = read_traces(record.data, json=record.is_json)
        if not received.spans:  # nothing in protobuf says whether a request holds spans or log records
            logs = read_logs(record.data, json=record.is_json)
            received = logs if logs.spans or not received.rejected else received
        if record.is_json and FEEDBACK.encode() in record.data:
            return [received, *feedback_in(msgspec.json.decode(record.data, type=_Resources))]
    except (BacktrailError, msgspec.DecodeError) as error:
        raise Unreadable(error.__cause__ or error) from None
    return [received]


def read_spans(spans: Iterable[dict[str, Any]], read: Callable[[dict[str, Any]], RawSpan]) -> Received:
    """Read each span. One that is unreadable is counted and left out."""
    received = Received()
    for span in spans:
        try:
            received.spans.append(read(span))
        except Unreadable as error:
            received.reject("a span", error)
    return received


def id_of(written: Any, digits: int) -> str:
    """Return an id of this many hex digits for a tracer's own id, which may be any string."""
    name = text(written)
    if not name:
        raise Unreadable("it has no id")
    plain = name.replace("-", "").lower()
    if re.fullmatch(f"[0-9a-f]{{{digits}}}", plain):
        return plain
    return (derived_id(name, 0) + derived_id(name, 1))[:digits]


def function_span(span: OtelSpanData, kind: str, inputs: Any, outputs: Any, usage: Iterable[Any]) -> RawSpan:
    """Convert a span that records a function's inputs and outputs, as LangSmith and MLflow do.

    `kind` is OpenInference's name for it. `usage` is tried in order if a model's outputs state none.
    """
    span.attributes |= {"openinference.span.kind": kind, "input.value": inputs, "output.value": outputs}
    if kind == "LLM":
        request = as_dict(inputs)
        messages = next((request[field] for field in _PROMPT_FIELDS if request.get(field)), inputs)
        if type(messages) is list and len(messages) == 1 and not is_history(messages):
            messages = messages[0]  # LangChain sends a batch of one
        stated = {
            "gen_ai.input.messages": messages,
            "gen_ai.system_instructions": request.get("system") or request.get("instructions"),
            "gen_ai.tool.definitions": request.get("tools"),
            "gen_ai.request.model": request.get("model"),
        }
        span.attributes |= {name: value for name, value in stated.items() if value}
    raw = to_raw(span)
    if raw.kind == "model":
        fields = model_fields(outputs)
        for found in map(read_usage, usage):
            fields = found | fields if "tokens_in" not in fields else fields
            if "cost" in found:
                fields.setdefault("cost", found["cost"])
        for field, value in fields.items():
            setattr(raw, field, value)
    if span.start_ns and not span.end_ns and not span.failed:
        raw.status = "open"
    return raw
