"""Mirrors each open OpenTelemetry span, so that its children and the SDK's nest in one tree."""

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
from backtrail.integrations.framework_run import note_chat_span
from backtrail.sdk import calls, guard
from backtrail.sdk import span as sdk_span
from backtrail.sdk.span import ActiveRun, ActiveSpan
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo
from backtrail.trace.values import as_dict, decode, printable

_AGENT_ATTRIBUTES = (
    "gen_ai.operation.name",
    "openinference.span.kind",
    "traceloop.span.kind",
    "backtrail.kind",
)
_USAGE = ("tokens_in", "tokens_cached", "tokens_cache_write", "tokens_out", "model", "provider", "cost")
_LANGCHAIN = "openinference.instrumentation.langchain"
_ENTRIES = (trace.SpanKind.SERVER, trace.SpanKind.CONSUMER)

_open_spans: dict[int, "OtelSpan"] = {}  # by span id
_providers: "weakref.WeakSet[Any]" = weakref.WeakSet()


class OtelSpan(ActiveSpan):
    def __init__(self, span: Span) -> None:
        context = span.get_span_context()
        around = _open_spans.get(span.parent.span_id) if span.parent else None
        parent = _inner(sdk_span.current.get(), around)
        run = parent.run if parent else _run_of_trace(f"{context.trace_id:032x}")
        self.in_sdk_run: bool = parent is not None and getattr(parent, "in_sdk_run", True)
        self.is_outside = run.ended
        if run.ended and not self.in_sdk_run and _is_agent_span(span):
            run = ActiveRun(run.id, run.info)
        super().__init__("other", printable(span.name), parent, run)
        self.span.id, self.span.instrumentation = f"{context.span_id:016x}", "otel"
        if parent is None and span.parent:
            self.span.parent = f"{span.parent.span_id:016x}"
        self.logged: list[Event] = []

    def close(self, ended: ReadableSpan, resource: Attributes) -> None:
        raw = to_raw(self._span_data(ended, resource))
        # The Agents SDK opens a tool's span just to ask for approval. A call that runs has a span of ours.
        if (raw.kind, raw.status, raw.output) == ("tool", "ok", None) and "openai_agents" in _scope_of(ended):
            raw.kind = "other"
        self._add_annotations(raw)
        self.span = raw
        self._hand_over()

    def _span_data(self, ended: ReadableSpan, resource: Attributes) -> OtelSpanData:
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

    def _add_annotations(self, raw: RawSpan) -> None:
        """Add what the agent told the SDK while this span was current, and the details of the run."""
        live, info = self.span, self.run.info
        raw.order, raw.sensitive, raw.mask = live.order, live.sensitive, calls.masked_keys
        raw.scores, raw.retry_reasons, raw.brake = live.scores, live.retry_reasons, live.brake or raw.brake
        raw.retries += live.retries
        raw.confidential |= live.within_confidential
        raw.within_confidential = live.within_confidential
        raw.outside = self.is_outside and raw.kind in ("model", "tool")
        raw.thread_of = live.thread_of if raw.outside else None
        if raw.kind == "model":
            raw.prompt, raw.prompt_version = self.prompt or (raw.prompt, raw.prompt_version)
            for field in _USAGE:
                if (given := getattr(live, field)) is not None:
                    setattr(raw, field, given)
        if self.notes:
            raw.notes = to_json(as_dict(decode(raw.notes or b"{}")) | self.notes)
        if self.in_sdk_run:
            raw.info = info
        else:
            stated = {field: value for field, value in structs.asdict(info).items() if value}
            raw.info = structs.replace(raw.info or RunInfo(), **stated)


class _SpanProcessor(SpanProcessor):
    _resource: Attributes | None = None  # a provider has one

    @guard.suppress_internal_errors
    def on_start(self, span: Span, parent_context: object = None) -> None:
        span_id = span.get_span_context().span_id
        _open_spans[span_id] = active = OtelSpan(span)
        active.open()
        if active.parent is None and _scope_of(span) == _LANGCHAIN:
            note_chat_span(active)
        weakref.finalize(span, _drop, span_id).atexit = False

    @guard.suppress_internal_errors
    def on_end(self, span: ReadableSpan) -> None:
        if span.context and (active := _open_spans.pop(span.context.span_id, None)):
            self._resource = self._resource or _plain(span.resource.attributes)
            active.close(span, self._resource)


def listen_to(provider: Any) -> None:
    if provider not in _providers:
        _providers.add(provider)
        sdk_span.choose_parent = _choose_parent
        provider.add_span_processor(_SpanProcessor())


def add_log(span_id: int, name: str, attributes: Mapping[str, Any] | None, body: Any) -> None:
    if active := _open_spans.get(span_id):
        event = log_event(name, _plain(attributes), decode(to_json(body)))
        active.logged += [event] if event else []


def _choose_parent(ours: ActiveSpan | None) -> ActiveSpan | None:
    if not _open_spans:
        return ours
    chosen = _inner(ours, _open_spans.get(trace.get_current_span().get_span_context().span_id))
    # LangChain's instrumentation never makes its spans current.
    langchain = sys.modules.get(_LANGCHAIN)
    if langchain and (span := langchain.get_current_span()):
        chosen = _inner(chosen, _open_spans.get(span.get_span_context().span_id))
    return chosen


def _inner(one: ActiveSpan | None, other: ActiveSpan | None) -> ActiveSpan | None:
    """Return the inner of two spans that are both current, which is the one that started later."""
    if one and other:
        return one if one.span.order > other.span.order else other
    return one or other


def _run_of_trace(trace_id: str) -> ActiveRun:
    run = ActiveRun.here(trace_id, "")
    run.info.agent = None
    run.ended = True  # a web request is not a run, so `run()` inside it starts one and links to it
    return run


def _scope_of(span: ReadableSpan) -> str:
    return span.instrumentation_scope.name if span.instrumentation_scope else ""


def _is_agent_span(span: Span) -> bool:
    return _scope_of(span).startswith("openinference") or any(
        name in (span.attributes or ()) for name in _AGENT_ATTRIBUTES
    )


@guard.suppress_internal_errors
def _drop(span_id: int) -> None:
    """Cancel a span that was garbage-collected before it ended, such as an abandoned stream's."""
    if active := _open_spans.pop(span_id, None):
        active.end("cancelled")


def _plain(attributes: Mapping[str, Any] | None) -> Attributes:
    """Return attributes as OTLP would deliver them: without tuples, and with only valid UTF-8."""
    plain: Attributes = decode(to_json(dict(attributes or {})))
    return plain
