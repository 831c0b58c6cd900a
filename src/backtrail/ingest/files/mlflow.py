"""Reads MLflow's traces, as `Trace.to_json`, `search_traces` and a trace's `traces.json` give them."""

from contextlib import suppress
from typing import Any

from backtrail.ingest.conventions.attributes import text
from backtrail.ingest.files.span_lists import span_data
from backtrail.ingest.files.spans import function_span, read_spans
from backtrail.ingest.otlp.requests import Received
from backtrail.llm.messages import parse_embedded_json
from backtrail.llm.usage import amount
from backtrail.trace.raw import RawSpan
from backtrail.trace.values import as_dict, decode, objects

_TRACE_ID = "mlflow.traceRequestId"
# Each attribute, and the name under which the conventions know it.
_ATTRIBUTES = {
    "mlflow.llm.model": "llm.model_name",
    "mlflow.llm.provider": "llm.provider",
    "mlflow.chat.tools": "gen_ai.tool.definitions",
    "mlflow.trace.user": "user.id",
    "mlflow.trace.session": "session.id",
    "invocation_params": "llm.invocation_parameters",
}
# MLflow uses Anthropic's names, but unlike Anthropic it includes these tokens in its input count.
_USAGE = {
    "cache_read_input_tokens": "cache_read_tokens",
    "cache_creation_input_tokens": "cache_write_tokens",
    "cache_creation_input_tokens_above_1hr": "cache_write_1h_tokens",
}


def matches(record: dict[str, Any]) -> bool:
    return any(_TRACE_ID in as_dict(span.get("attributes")) for span in _spans_of(record)[:1])


def read(record: dict[str, Any]) -> Received:
    info = as_dict(record.get("info")) or record
    metadata = as_dict(info.get("trace_metadata") or info.get("request_metadata"))
    about_run = {_ATTRIBUTES[name]: value for name, value in metadata.items() if name in _ATTRIBUTES}
    return read_spans(_spans_of(record), lambda span: _span(span, about_run))


def _spans_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    return objects(as_dict(record.get("data")).get("spans") or record.get("spans")) or [record]


def _span(written: dict[str, Any], about_run: dict[str, Any]) -> RawSpan:
    stated = {name: _decoded(value) for name, value in as_dict(written.get("attributes")).items()}
    if (trace_id := text(written.get("trace_id"))) and trace_id.startswith("tr-"):  # as version 3.5 writes it
        written = written | {"trace_id": trace_id.removeprefix("tr-")}
    span = span_data(written, {})
    span.attributes = {
        _ATTRIBUTES.get(name, name): value
        for name, value in stated.items()
        if name in _ATTRIBUTES or not name.startswith("mlflow.")
    }
    if span.parent is None:
        span.attributes |= about_run
    kind = str(stated.get("mlflow.spanType")).upper().replace("CHAT_MODEL", "LLM")
    usage = {_USAGE.get(name, name): n for name, n in as_dict(stated.get("mlflow.chat.tokenUsage")).items()}
    cost = amount(as_dict(stated.get("mlflow.llm.cost")).get("total_cost"))
    inputs, outputs = stated.get("mlflow.spanInputs"), stated.get("mlflow.spanOutputs")
    return function_span(span, kind, inputs, outputs, [usage | {"cost": cost}])


def _decoded(value: Any) -> Any:
    """MLflow writes every attribute as JSON."""
    if type(value) is str and not value.startswith(("{", "[")):
        with suppress(ValueError):
            return decode(value)
    return parse_embedded_json(value)
