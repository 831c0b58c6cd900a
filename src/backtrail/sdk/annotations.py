"""Functions that add details to the current run or call. Outside a run they do nothing."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Raw

from backtrail.sdk import guard, runtime
from backtrail.sdk.guard import suppress_internal_errors
from backtrail.sdk.span import ActiveSpan, parent_span
from backtrail.trace.records import Brake, Kind, Rejection
from backtrail.trace.values import MAX_BYTES, printable, snapshot

_MAX_TOKENS = 10**12
_DEEPEST = 6  # containers inside one another, which may form a cycle
_BRAKE_WORDS: dict[Brake, str] = {
    "turns": "turn|step|iter|round",
    "timeout": "time|deadline|second",
    "budget": "budget|cost|token",
}


def usage(
    *,
    input: int | None = None,
    output: int | None = None,
    cached: int | None = None,
    cache_write: int | None = None,
    model: str | None = None,
    cost: float | None = None,
    provider: str | None = None,
) -> None:
    """Record the current model call's usage. `input` includes cached tokens, and `cost` is in USD."""
    try:  # cheaper than `suppress_internal_errors`, and every model call comes here
        if active := _nearest("model") or _otel_span():
            span = active.span
            if input is not None:
                span.tokens_in = _count(input)
            if output is not None:
                span.tokens_out = _count(output)
            if cached is not None:
                span.tokens_cached = _count(cached)
            if cache_write is not None:
                span.tokens_cache_write = _count(cache_write)
            if model:
                span.model = str(model)
            if provider:
                span.provider = str(provider)
            if cost is not None and math.isfinite(cost):
                span.cost = float(cost)
    except Exception as error:
        guard.on_error(error)


@suppress_internal_errors
def retry(reason: object = "") -> None:
    """Count one retry on the current call."""
    if active := _nearest("tool", "model") or parent_span():
        span = active.span
        span.retries += 1
        span.retry_reasons = [*(span.retry_reasons or ())[:19], str(reason)]


@suppress_internal_errors
def reject(tool: str, arguments: Mapping[str, Any] | str | None, reason: str, kind: str = "refused") -> None:
    """Record a call that the model asked for and the agent's loop refused to make."""
    from backtrail.llm.messages import parse_embedded_json
    from backtrail.sdk.calls import masked_keys

    active = ActiveSpan("tool", str(tool), parent_span())
    active.meters = ()
    active.set("input", parse_embedded_json(arguments))
    active.span.instrumentation, active.span.mask = "reported", masked_keys
    active.span.rejection = Rejection(str(kind), str(reason))
    active.open()
    active.end("rejected")


@suppress_internal_errors
def stop(reason: Brake | str) -> None:
    """Record that the agent's own loop forced the run to stop, and returns."""
    if here := parent_span():
        active = here.nearest("run") or here.outermost()
        named = (brake for brake, words in _BRAKE_WORDS.items() if re.search(words, reason.lower()))
        active.span.brake = next(named, "loop")
        if reason != active.span.brake:
            active.notes = {**(active.notes or {}), "stop": reason}


@suppress_internal_errors
def note(**fields: Any) -> None:
    """Add fields to the current span."""
    if active := parent_span():
        active.notes = {
            **(active.notes or {}),
            **{key: Raw(snapshot(value, budget=MAX_BYTES)[0]) for key, value in fields.items()},
        }


@suppress_internal_errors
def sensitive(*values: object) -> None:
    """Mask these values wherever they appear in this run and its session."""
    if active := parent_span():
        run, exporter = active.run, runtime.get()
        run.sensitive.extend(map(printable, _texts_in(values)))
        # The values travel with a span, and this process may end no other of the run.
        if (run.ended or run.info.process != exporter.process) and active.span.id not in exporter.open:
            carrier = ActiveSpan("step", "sensitive", active)
            carrier.open()
            carrier.end("ok")


def _texts_in(value: Any, depth: int = 0) -> Iterator[str]:
    """Yield a value as text, or each value in a container. A secret of pydantic's prints only stars."""
    if hasattr(type(value), "get_secret_value"):
        value = value.get_secret_value()
    if isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for item in (value.values() if isinstance(value, dict) else value) if depth < _DEEPEST else ():
            yield from _texts_in(item, depth + 1)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def run_id() -> str | None:
    """Return the id of the run that this code is in, or None."""
    active = parent_span()
    return active.shown_run_id() if active else None


def _nearest(*kinds: Kind) -> ActiveSpan | None:
    active = parent_span()
    return active if active is None or active.span.kind in kinds else active.nearest(*kinds)


def _otel_span() -> ActiveSpan | None:
    """Return the current span if it is OpenTelemetry's. Its kind is known only once it ends."""
    active = parent_span()
    return active if active and active.span.instrumentation == "otel" else None


def _count(given: int) -> int | None:
    return int(given) if 0 <= given < _MAX_TOKENS else None
