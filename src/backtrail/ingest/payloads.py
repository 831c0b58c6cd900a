"""Converts the inputs and outputs that another tracer recorded to the snapshots that the pipeline takes."""

import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from backtrail.ingest.conventions.attributes import SpanAttributes
from backtrail.llm.messages import is_history, parse_embedded_json
from backtrail.llm.tool_results import read_tool_result, rejection_in
from backtrail.trace.raw import RawSpan, Snapshot
from backtrail.trace.turns import BARE_ARGUMENT
from backtrail.trace.values import as_dict, decode, snapshot

Scalar = str | int | float | bool | None


def to_json(value: Any) -> Snapshot:
    return snapshot(value)[0]


def as_arguments(value: Any) -> Snapshot:
    return to_json(value if type(value) is dict else {BARE_ARGUMENT: value})


def scalars(values: Mapping[str, Any], most: int, longest: int) -> dict[str, Scalar]:
    """Return the scalar values. A long string is dropped, not cut, as half a value would escape masking."""
    fitting = ((name, value) for name, value in values.items() if _is_scalar(value, longest))
    return dict(islice(fitting, most))


def _is_scalar(value: Any, longest: int) -> bool:
    kind = type(value)
    if kind is str:
        return len(value) <= longest
    return kind is bool or (kind is int and abs(value) < 2**63) or (kind is float and math.isfinite(value))


def add_model_values(raw: RawSpan, facts: SpanAttributes) -> None:
    sent = parse_embedded_json(facts.get("messages", facts.get("input")))
    if type(sent) is dict and is_history(sent.get("messages")):
        sent = sent["messages"]
    messages = sent if type(sent) is list else [{"role": "user", "content": sent}] if sent else []
    if system := facts.get("system"):
        messages = [{"role": "system", "content": parse_embedded_json(system)}, *messages]
    if messages:
        raw.input = [to_json(message) for message in messages]
    if reply := facts.get("reply", facts.get("output")):
        raw.output = to_json(parse_embedded_json(reply))
    request = as_dict(facts.get("request"))
    if tools := facts.get("tools"):
        request["tools"] = parse_embedded_json(tools)
    if request:
        raw.request = to_json(request)


def add_tool_values(raw: RawSpan, facts: SpanAttributes) -> None:
    if (arguments := facts.get("input")) is not None:
        raw.input = as_arguments(parse_embedded_json(arguments))
    output = facts.get("output", facts.get("reply"))
    if output is None:
        return
    result = read_tool_result(_decoded(output))
    raw.output = to_json(result.content)
    raw.call_id = raw.call_id or result.id
    if raw.status == "ok" and (rejection := rejection_in(result)):
        raw.status, raw.rejection = "rejected", rejection


def _decoded(value: Any) -> Any:
    """Decode a value, including a string that an instrumentation wrote as JSON, in quotes."""
    if type(value) is str and value.startswith('"'):
        with suppress(ValueError):
            value = decode(value)
    return parse_embedded_json(value)


def add_values(raw: RawSpan, facts: SpanAttributes) -> None:
    """Set the input and output of a span that is not a model or tool call."""
    if (given := _decoded(facts.get("input", facts.get("messages")))) is not None:
        raw.input = to_json(given)
    if (made := _decoded(facts.get("output", facts.get("reply")))) is not None:
        raw.output = to_json(made)
