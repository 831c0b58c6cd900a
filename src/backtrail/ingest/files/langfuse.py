"""A trace as Langfuse's page downloads it, or as its API gives it."""

import re
from typing import Any

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.span_data import OtelSpanData, Unreadable, nanoseconds
from backtrail.trace.repair import derived_id
from backtrail.trace.values import as_dict, objects

_OBSERVATION = {
    "type": "type",
    "input": "input",
    "output": "output",
    "model": "model.name",
    "modelParameters": "model.parameters",
    "usageDetails": "usage_details",
    "costDetails": "cost_details",
    "promptName": "prompt.name",
    "promptVersion": "prompt.version",
}
_TRACE = {
    "name": "trace.name",
    "userId": "user.id",
    "sessionId": "session.id",
    "release": "release",
    "input": "trace.input",
    "output": "trace.output",
}


def is_trace(record: dict[str, Any]) -> bool:
    return any(map(is_observation, objects(record.get("observations"))[:1]))


def is_observation(record: dict[str, Any]) -> bool:
    return "traceId" in record and "startTime" in record and "type" in record


def observe(observation: dict[str, Any], export: dict[str, Any]) -> OtelSpanData:
    attributes = as_dict(as_dict(observation.get("metadata")).get("attributes")) | {
        f"langfuse.observation.{name}": observation.get(field) for field, name in _OBSERVATION.items()
    }
    if not observation.get("usageDetails"):  # exports from before it had details
        usage = as_dict(observation.get("usage"))
        counted = present(input=usage.get("input") or None, output=usage.get("output") or None)
        attributes["langfuse.observation.usage_details"] = counted
    if observation.get("environment") != "default":
        attributes["langfuse.environment"] = observation.get("environment")
    parent = observation.get("parentObservationId")
    if not parent:
        trace = as_dict(export.get("trace")) or export
        attributes |= {f"langfuse.{name}": trace.get(field) for field, name in _TRACE.items()}
    return OtelSpanData(
        trace=_id(observation.get("traceId"), 32),
        id=_id(observation.get("id"), 16),
        parent=_id(parent, 16) if parent else None,
        name=text(observation.get("name")) or "",
        start_ns=nanoseconds(observation.get("startTime")),
        end_ns=nanoseconds(observation.get("endTime")),
        attributes=attributes,
        failed=observation.get("level") == "ERROR",
        status_message=text(observation.get("statusMessage")) or "",
    )


def _id(written: Any, digits: int) -> str:
    """Langfuse takes any string for an id."""
    name = text(written)
    if not name:
        raise Unreadable("it has no id")
    plain = name.replace("-", "").lower()
    if re.fullmatch(f"[0-9a-f]{{{digits}}}", plain):
        return plain
    return (derived_id(name, 0) + derived_id(name, 1))[:digits]
