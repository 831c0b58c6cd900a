"""Turns another tracer's span into one of ours."""

from typing import Any, Literal

from msgspec import structs

from backtrail.ingest.conventions.attributes import SpanAttributes, present, text
from backtrail.ingest.conventions.native import EXPORTED
from backtrail.ingest.conventions.routing import read_attributes
from backtrail.ingest.exported import restored
from backtrail.ingest.failures import set_status
from backtrail.ingest.payloads import add_model_values, add_tool_values, add_values, scalars, to_json
from backtrail.ingest.span_data import Attributes, OtelSpanData
from backtrail.llm.finish import finish_reason, read_finish_reason
from backtrail.llm.messages import parse_embedded_json
from backtrail.llm.usage import amount, count, find_usage, set_usage
from backtrail.trace.raw import Billing, RawSpan
from backtrail.trace.records import Rejection, RunInfo
from backtrail.trace.repair import ENTRY_NOTE
from backtrail.trace.summary import SERVICE_TAG
from backtrail.trace.values import as_dict

MAX_NOTES = 32
MAX_NOTE_CHARS = 300
_RUN_FACTS = frozenset(("agent", "trigger", "user", "session", "conversation", "env", "version", "tags"))
_USAGE = ("tokens_in", "tokens_cached", "tokens_out", "cost")

# Facts about usage, each with a name that `set_usage` reads.
_COUNTS = {
    "tokens_in": "prompt_tokens",
    "tokens_out": "completion_tokens",
    "tokens_total": "total_tokens",
    "tokens_cached": "cached_tokens",
    "tokens_cache_write": "cache_write_tokens",
    "tokens_reasoning": "reasoning_tokens",
    **{name: name for name in ("input_audio_tokens", "output_audio_tokens", "cache_audio_read_tokens")},
    **{name: name for name in ("cache_write_1h_tokens", "web_searches")},
}

_last_resource: tuple[Attributes, SpanAttributes] = {}, {}


def to_raw(span: OtelSpanData, instrumentation: Literal["otel", "log"] = "otel") -> RawSpan:
    """Convert the span. Raises `Unreadable`."""
    if EXPORTED in span.attributes:
        return restored(span)
    facts = read_attributes(span)
    raw = RawSpan(
        run=span.trace,
        id=span.id,
        parent=span.parent,
        kind="model" if instrumentation == "log" else facts.get("kind", "other"),
        name=span.name or "unnamed",
        started_at=span.started_at,
        duration_s=(span.end_ns - span.start_ns) / 1e9 if span.start_ns and span.end_ns else None,
        instrumentation=instrumentation,
    )
    if span.failed or "error_type" in facts or span.events:
        set_status(raw, span, facts)
    _add_content(raw, facts)
    if "own" in facts:
        _add_stated(raw, facts)
    if raw.kind in ("run", "model") or span.parent is None or not _RUN_FACTS.isdisjoint(facts):
        raw.info = _run_info(_resource_facts(span.resource) | facts)
    _add_notes(raw, facts, span.is_entry)
    return raw


def _add_content(raw: RawSpan, facts: SpanAttributes) -> None:
    if raw.kind == "model":
        _add_model_facts(raw, facts)
        add_model_values(raw, facts)
    elif raw.kind == "tool":
        raw.name = text(facts.get("tool")) or raw.name
        raw.call_id = text(facts.get("call_id"))
        add_tool_values(raw, facts)
    else:
        add_values(raw, facts)
    raw.purpose = facts.get("purpose")
    if raw.kind == "run":
        raw.name = text(facts.get("agent")) or raw.name
    if "prompt" in facts:
        raw.prompt, raw.prompt_version = text(facts["prompt"]), text(facts.get("prompt_version"))


def _add_model_facts(raw: RawSpan, facts: SpanAttributes) -> None:
    raw.requested_model = text(facts.get("requested_model"))
    raw.model = text(facts.get("model")) or raw.requested_model
    raw.response_id = text(facts.get("response_id"))
    raw.provider = text(facts.get("provider") or facts.get("api"))
    host = text(facts.get("host"))
    request = as_dict(facts.get("request"))
    raw.provider_url = text(facts.get("url") or request.get("base_url")) or (host and f"https://{host}/")
    # A whole response has details that attributes leave out, such as a cache's lifetime.
    response = facts.get("response") or parse_embedded_json(facts.get("output"))
    raw.finish_reason = finish_reason(facts.get("finish_reason")) or read_finish_reason(response)
    asked = request | present(service_tier=facts.get("service_tier") or facts.get("requested_tier"))
    if find_usage(response):
        set_usage(raw, response, asked)
    if raw.tokens_in is None:
        set_usage(raw, {name: facts[fact] for fact, name in _COUNTS.items() if fact in facts}, asked)
        if raw.billing:
            raw.billing.usage = None  # the attributes are not in any provider's form
    if raw.tokens_in is None and "usage" in facts:
        set_usage(raw, facts["usage"], asked)
    if (cost := amount(facts.get("cost"))) is not None and raw.cost != 0:
        raw.cost = cost
    if (estimate := amount(facts.get("estimated_cost"))) is not None:
        raw.billing = structs.replace(raw.billing or Billing(), estimate=estimate)


def _add_stated(raw: RawSpan, facts: SpanAttributes) -> None:
    raw.effect = facts.get("effect")
    raw.brake = facts.get("brake")
    raw.retries = count(facts.get("retries")) or 0
    if raw.kind in ("tool", "step"):
        raw.version = text(facts.pop("version", None))  # anywhere else it is the code's
    raw.idempotency_key = text(facts.get("idempotency_key"))
    raw.confidential = facts.get("confidential") in (True, "true")
    kind, reason = text(facts.get("rejection")), text(facts.get("rejection_reason"))
    if refusal := kind or reason:
        reason = reason or (raw.error.message if raw.error else "") or refusal
        raw.status, raw.rejection, raw.error = "rejected", Rejection(refusal, reason), None


def _resource_facts(resource: Attributes) -> SpanAttributes:
    """Return the facts about a resource. The last one's are cached, since spans in a row share it."""
    global _last_resource
    known, facts = _last_resource
    if known is not resource:
        everything = read_attributes(OtelSpanData(trace="1" * 32, id="1" * 16, attributes=resource))
        facts = {fact: everything[fact] for fact in (*_RUN_FACTS, "service") if fact in everything}
        _last_resource = resource, facts
    return facts


def _run_info(facts: SpanAttributes) -> RunInfo:
    tags = scalars(as_dict(facts["tags"]), MAX_NOTES, MAX_NOTE_CHARS) if "tags" in facts else {}
    service = text(facts.get("service"))
    if service and not service.startswith("unknown_service"):
        tags[SERVICE_TAG] = service
    return RunInfo(
        agent=text(facts.get("agent")),
        trigger=facts.get("trigger"),
        user=text(facts.get("user")),
        session=text(facts.get("session") or facts.get("conversation")),
        env=text(facts.get("env")),
        version=text(facts.get("version")),
        tags=tags,
    )


def _add_notes(raw: RawSpan, facts: SpanAttributes, is_entry: bool) -> None:
    notes: dict[str, Any] = facts.get("notes") or {}
    if raw.kind in ("run", "other"):
        # Totals and embeddings are shown, but count in no figure.
        notes |= {f"reported.{fact}": facts[fact] for fact in _USAGE if fact in facts}
    if notes:
        flat = {name: _joined(value) if type(value) is list else value for name, value in notes.items()}
        notes = scalars(flat, MAX_NOTES, MAX_NOTE_CHARS)
    if is_entry:
        notes[ENTRY_NOTE] = "server"
    if notes:
        raw.notes = to_json(notes)


def _joined(values: list[Any]) -> str | None:
    return ", ".join(values) if all(type(value) is str for value in values) else None
