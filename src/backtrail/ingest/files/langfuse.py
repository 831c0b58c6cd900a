"""Reads Langfuse's traces and observations: a page's download, any version of its API, or a blob export."""

import re
from functools import lru_cache
from typing import Any

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.files.spans import id_of, read_spans
from backtrail.ingest.mapping import to_raw
from backtrail.ingest.otlp.requests import Received
from backtrail.ingest.span_data import Attributes, OtelSpanData, nanoseconds
from backtrail.llm.messages import parse_embedded_json
from backtrail.trace.raw import RawSpan
from backtrail.trace.repair import derived_id
from backtrail.trace.values import as_dict, objects

# Each field, and the attribute under which Langfuse's SDKs send it.
_OBSERVATION = {
    "type": "observation.type",
    "input": "observation.input",
    "output": "observation.output",
    "model": "observation.model.name",
    "providedModelName": "observation.model.name",
    "modelParameters": "observation.model.parameters",
    "usageDetails": "observation.usage_details",
    "costDetails": "observation.cost_details",
    "promptName": "observation.prompt.name",
    "promptVersion": "observation.prompt.version",
}
_RUN = {"traceName": "trace.name", "userId": "user.id", "sessionId": "session.id", "release": "release"}
_TRACE = _RUN | {"name": "trace.name", "input": "trace.input", "output": "trace.output"}
_EMPTY: tuple[Any, ...] = (None, "", "\\N", {}, "{}")  # how the exports write a missing value
_TYPES = {
    "SPAN",
    "GENERATION",
    "EVENT",
    "AGENT",
    "TOOL",
    "CHAIN",
    "RETRIEVER",
    "EVALUATOR",
    "EMBEDDING",
    "GUARDRAIL",
}


def matches(record: dict[str, Any]) -> bool:
    return any(map(_is_observation, _observations(record)[:1])) or _is_trace_row(record)


def read(record: dict[str, Any]) -> Received:
    if observations := _observations(record):
        trace = {} if _is_observation(record) else _fields(as_dict(record.get("trace")) or record)
        return read_spans(observations, lambda observation: _span(_fields(observation), trace))
    return read_spans([_fields(record)], _trace_row_span)


def _observations(record: dict[str, Any]) -> list[dict[str, Any]]:
    if _is_observation(record):
        return [record]
    return objects(record.get("observations") or as_dict(record.get("trace")).get("observations"))


def _is_observation(record: dict[str, Any]) -> bool:
    if "traceId" in record:
        return "startTime" in record and "type" in record
    return "trace_id" in record and "start_time" in record and text(record.get("type")) in _TYPES


def _is_trace_row(record: dict[str, Any]) -> bool:
    """Return whether this is a trace without its observations, as in the `traces` folder of an export."""
    return record.keys() >= {"id", "timestamp", "tags", "public", "release"}


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that have a value, under the API's names. Blob exports use snake case."""
    return {_camel_case(name): value for name, value in record.items() if value not in _EMPTY}


@lru_cache(maxsize=256)
def _camel_case(name: str) -> str:
    return re.sub("_([a-z])", lambda letter: letter[1].upper(), name)


def _span(observation: dict[str, Any], trace: dict[str, Any]) -> RawSpan:
    attributes = _original_attributes(observation) | _attributes(observation, _OBSERVATION | _RUN)
    if "usageDetails" not in observation:  # exports from before it had details
        usage = as_dict(observation.get("usage"))
        counted = present(input=usage.get("input") or None, output=usage.get("output") or None)
        attributes["langfuse.observation.usage_details"] = counted
    if cost := observation.get("totalCost") or observation.get("calculatedTotalCost"):
        details = as_dict(parse_embedded_json(observation.get("costDetails")))
        attributes["langfuse.observation.cost_details"] = {"total": cost} | details
    parent = observation.get("parentObservationId")
    if observation.get("isRootObservation") is True or parent == f"t-{observation.get('traceId')}":
        parent = None  # its parent is outside the application, or stands for the trace itself
    if not parent:
        attributes |= _attributes(trace, _TRACE)
    span = OtelSpanData(
        trace=id_of(observation.get("traceId"), 32),
        id=id_of(observation.get("id"), 16),
        parent=id_of(parent, 16) if parent else None,
        name=text(observation.get("name")) or "",
        start_ns=nanoseconds(observation.get("startTime")),
        end_ns=nanoseconds(observation.get("endTime")),
        attributes=attributes,
        failed=observation.get("level") == "ERROR",
        status_message=text(observation.get("statusMessage")) or "",
    )
    return to_raw(span)


def _trace_row_span(trace: dict[str, Any]) -> RawSpan:
    """Return a span that carries the trace's name, user and session to its run, without becoming the root."""
    trace_id = id_of(trace.get("id"), 32)
    span = OtelSpanData(
        trace=trace_id,
        id=derived_id(trace_id, "trace"),
        parent=derived_id(trace_id),
        name=text(trace.get("name")) or "",
        start_ns=nanoseconds(trace.get("timestamp")),
        attributes=_attributes(trace, _TRACE),
    )
    return to_raw(span)


def _attributes(fields: dict[str, Any], names: dict[str, str]) -> Attributes:
    attributes = {f"langfuse.{name}": fields[field] for field, name in names.items() if field in fields}
    if fields.get("environment", "default") != "default":
        attributes["langfuse.environment"] = fields["environment"]
    return attributes


def _original_attributes(observation: dict[str, Any]) -> Attributes:
    """Return the attributes of the OpenTelemetry span that became this observation."""
    metadata = as_dict(parse_embedded_json(observation.get("metadata")))
    flattened = {
        name.removeprefix("attributes."): value
        for name, value in metadata.items()
        if name.startswith("attributes.")
    }
    return flattened | as_dict(parse_embedded_json(metadata.get("attributes")))
