"""What an agent says about the run or call that it is in. Outside any, these do nothing."""

import math
import re
from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from backtrail.sdk import guard
from backtrail.sdk.guard import suppress_internal_errors
from backtrail.sdk.span import ActiveSpan, parent_span
from backtrail.trace.records import Brake, Kind, Rejection, Score
from backtrail.trace.values import printable, snapshot

_MOST_TOKENS = 10**12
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
) -> None:
    """Inside a model call. `input` includes the cached and cache-writing tokens; `cost` is in USD."""
    try:  # as `harmless` would, at less cost to every model call
        if frame := _nearest("model") or _other_tracers():
            span = frame.span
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
            if cost is not None and math.isfinite(cost):
                span.cost = float(cost)
    except Exception as error:
        guard.on_error(error)


@suppress_internal_errors
def retry(reason: object = "") -> None:
    """Counts one retry on the current call."""
    if frame := _nearest("tool", "model") or parent_span():
        span = frame.span
        span.retries += 1
        span.retry_reasons = [*(span.retry_reasons or ())[:19], str(reason)]


@suppress_internal_errors
def reject(tool: str, arguments: Mapping[str, Any] | str | None, reason: str, kind: str = "refused") -> None:
    """Records a call that the model asked for and the agent's loop refused to make."""
    from backtrail.llm.messages import parse_embedded_json
    from backtrail.sdk.calls import masked_keys

    frame = ActiveSpan("tool", str(tool), parent_span())
    frame.meters = ()
    frame.set("input", parse_embedded_json(arguments))
    frame.span.instrumentation, frame.span.mask = "reported", masked_keys
    frame.span.rejection = Rejection(str(kind), str(reason))
    frame.open()
    frame.end("rejected")


@suppress_internal_errors
def stop(reason: Brake | str) -> None:
    """Records that the agent's own loop forced the run to stop, and returns."""
    if here := parent_span():
        frame = here.nearest("run") or here.outermost()
        named = (brake for brake, words in _BRAKE_WORDS.items() if re.search(words, reason.lower()))
        frame.span.brake = next(named, "loop")
        if reason != frame.span.brake:
            frame.notes = {**(frame.notes or {}), "stop": reason}


@suppress_internal_errors
def score(name: str, value: float, of: float | None = None) -> None:
    """A mark for the current step or run, which replays and evals compare."""
    if (frame := parent_span()) and math.isfinite(value) and math.isfinite(of or 0):
        mark = Score(float(value), None if of is None else float(of))
        frame.span.scores = {**(frame.span.scores or {}), str(name): mark}


@suppress_internal_errors
def note(**fields: Any) -> None:
    """Adds fields to the current span."""
    if frame := parent_span():
        frame.notes = {
            **(frame.notes or {}),
            **{key: Raw(snapshot(value)[0]) for key, value in fields.items()},
        }


@suppress_internal_errors
def sensitive(*values: object) -> None:
    """Masks these values wherever they appear in this run from now on."""
    if frame := parent_span():
        frame.run.sensitive.extend(printable(str(value)) for value in values if value is not None)


def run_id() -> str | None:
    """The id of the run that this code is in."""
    frame = parent_span()
    return frame.shown_run_id() if frame else None


def _nearest(*kinds: Kind) -> ActiveSpan | None:
    frame = parent_span()
    return frame if frame is None or frame.span.kind in kinds else frame.nearest(*kinds)


def _other_tracers() -> ActiveSpan | None:
    """Such a span tells whether it is a model call only when it ends."""
    frame = parent_span()
    return frame if frame and frame.span.instrumentation == "otel" else None


def _count(given: int) -> int | None:
    return int(given) if 0 <= given < _MOST_TOKENS else None
