"""A frame for each live OpenTelemetry span, so that its children and ours nest in one tree."""

import sys
import weakref
from collections.abc import Mapping
from typing import Any

from msgspec import structs
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from backtrail.ingest.conventions.genai_events import log_event
from backtrail.ingest.mapping import to_raw
from backtrail.ingest.payloads import to_json
from backtrail.ingest.span_data import Attributes, Event, OtelSpanData
from backtrail.sdk import calls, guard
from backtrail.sdk import span as frames
from backtrail.sdk.span import ActiveRun, ActiveSpan
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo
from backtrail.trace.values import as_dict, decode, printable

_AGENT_MARKS = ("gen_ai.operation.name", "openinference.span.kind", "traceloop.span.kind", "backtrail.kind")
_USAGE = ("tokens_in", "tokens_cached", "tokens_cache_write", "tokens_out", "model", "provider", "cost")
_ENTRIES = (trace.SpanKind.SERVER, trace.SpanKind.CONSUMER)

_live: dict[int, "OtelSpan"] = {}  # by span id
_providers: "weakref.WeakSet[Any]" = weakref.WeakSet()


class OtelSpan(ActiveSpan):
    def __init__(self, span: Span) -> None:
        context = span.get_span_context()
        around = _live.get(span.parent.span_id) if span.parent else None
        parent = _inner(frames.current.get(), around)
        run = parent.run if parent else _run_of_trace(f"{context.trace_id:032x}")
        self.is_ours: bool = parent is not None and getattr(parent, "is_ours", True)
        if run.ended and not self.is_ours and _is_an_agents(span):
            run = ActiveRun(run.id, run.info)
        super().__init__("other", printable(span.name), parent, run)
        self.span.id, self.span.instrumentation = f"{context.span_id:016x}", "otel"
        if parent is None and span.parent:
            self.span.parent = f"{span.parent.span_id:016x}"
        self.logged: list[Event] = []

    def close(self, ended: ReadableSpan, resource: Attributes) -> None:
        raw = to_raw(self._observed(ended, resource))
        self._add_remarks(raw)
        self.span = raw
        self._hand_over()

    def _observed(self, ended: ReadableSpan, resource: Attributes) -> OtelSpanData:
        events = [(event.name, _plain(event.attributes)) for event in ended.events]
        return OtelSpanData(
            trace=self.run.id,
            id=self.span.id,
            parent=self.span.parent,
            name=printable(ended.name),
            start_ns=ended.start_time or 0,
            end_ns=ended.end_time or 0,
            attributes=_plain(ended.attributes),
            events=events + self.logged,
            failed=ended.status.status_code is trace.StatusCode.ERROR,
            status_message=printable(ended.status.description or ""),
            is_entry=ended.kind in _ENTRIES,
            resource=resource,
        )

    def _add_remarks(self, raw: RawSpan) -> None:
        """What the SDK was told while this span was current, and what it knows of the run."""
        live, told = self.span, self.run.info
        raw.order, raw.sensitive, raw.mask = live.order, live.sensitive, calls.masked_keys
        raw.scores, raw.retry_reasons, raw.brake = live.scores, live.retry_reasons, live.brake or raw.brake
        raw.retries += live.retries
        if raw.kind == "model":
            raw.prompt, raw.prompt_version = self.prompt or (raw.prompt, raw.prompt_version)
            for field in _USAGE:
                if (given := getattr(live, field)) is not None:
                    setattr(raw, field, given)
        if self.notes:
            raw.notes = to_json(as_dict(decode(raw.notes or b"{}")) | self.notes)
        if self.is_ours:
            raw.info = told
        else:
            stated = {fact: value for fact, value in structs.asdict(told).items() if value}
            raw.info = structs.replace(raw.info or RunInfo(), **stated)


class _SpanProcessor(SpanProcessor):
    _resource: Attributes | None = None  # a provider has one

    @guard.suppress_internal_errors
    def on_start(self, span: Span, parent_context: object = None) -> None:
        span_id = span.get_span_context().span_id
        _live[span_id] = frame = OtelSpan(span)
        frame.open()
        weakref.finalize(span, _drop, span_id).atexit = False

    @guard.suppress_internal_errors
    def on_end(self, span: ReadableSpan) -> None:
        if span.context and (frame := _live.pop(span.context.span_id, None)):
            self._resource = self._resource or _plain(span.resource.attributes)
            frame.close(span, self._resource)


def listen_to(provider: Any) -> None:
    if provider not in _providers:
        _providers.add(provider)
        frames.choose_parent = _choose_parent
        provider.add_span_processor(_SpanProcessor())


def add_log(span_id: int, name: str, attributes: Mapping[str, Any] | None, body: Any) -> None:
    if frame := _live.get(span_id):
        event = log_event(name, _plain(attributes), decode(to_json(body)))
        frame.logged += [event] if event else []


def _choose_parent(ours: ActiveSpan | None) -> ActiveSpan | None:
    if not _live:
        return ours
    chosen = _inner(ours, _live.get(trace.get_current_span().get_span_context().span_id))
    # LangChain's instrumentation never makes its spans current.
    langchain = sys.modules.get("openinference.instrumentation.langchain")
    if langchain and (span := langchain.get_current_span()):
        chosen = _inner(chosen, _live.get(span.get_span_context().span_id))
    return chosen


def _inner(one: ActiveSpan | None, other: ActiveSpan | None) -> ActiveSpan | None:
    """Of two spans that are both current, the one that started later is inside the other."""
    if one and other:
        return one if one.span.order > other.span.order else other
    return one or other


def _run_of_trace(trace_id: str) -> ActiveRun:
    run = ActiveRun.here(trace_id, "")
    run.info.agent = None
    run.ended = True  # a web request is no run yet, so `run()` inside it starts one and links to it
    return run


def _is_an_agents(span: Span) -> bool:
    scope = span.instrumentation_scope.name if span.instrumentation_scope else ""
    return scope.startswith("openinference") or any(mark in (span.attributes or ()) for mark in _AGENT_MARKS)


@guard.suppress_internal_errors
def _drop(span_id: int) -> None:
    """A span that is collected without having ended, as an abandoned stream's is."""
    if frame := _live.pop(span_id, None):
        frame.end("cancelled")


def _plain(attributes: Mapping[str, Any] | None) -> Attributes:
    """As if they had come over the wire: no tuples, and no string that UTF-8 cannot hold."""
    plain: Attributes = decode(to_json(dict(attributes or {})))
    return plain
