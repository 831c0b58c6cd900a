"""Masks a parsed span. Every string in it goes through the redactor."""

import re
from collections.abc import Callable
from sys import getsizeof
from typing import Any

from msgspec import structs

from backtrail.llm.messages import as_text
from backtrail.processing.parsed_histories import ParsedHistory
from backtrail.processing.parsed_spans import ParsedSpan, Payload, read_object
from backtrail.processing.parsed_values import ParsedValue
from backtrail.processing.previews import answer_in, question_in, shorten, texts_of, without_unfinished_value
from backtrail.processing.state import RunState
from backtrail.processing.turns import argument_sources, describe_turn, mask_given_calls, masked_rejection
from backtrail.processing.values import ValueRedactor, withheld
from backtrail.processing.vault import private_handle, why_handle
from backtrail.provenance.code_arguments import SeenValues
from backtrail.provenance.documents import figures_held, untraced_figures
from backtrail.settings import Settings
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import MESSAGE_CHARS, PREVIEW_CHARS, Failure, RunInfo, Span, SpanFields, Value
from backtrail.trace.shortening import CUT

_NOTES_CHARS = 4000
_TAGS_CHARS = 2000
_MOST_FRAMES = 30
_MOST_REASONS = 20
_RUN_BYTES, _SHORT_CHARS = 32 * 2**20, 60
_LONGEST_SHAPE = 200
# The start of an email address, a key or a long number, which is known by its shape only once it is whole.
_UNFINISHED_SHAPE = re.compile(
    r"(?<!\S)(?:[A-Z]{0,2}\+?\d[\d -]{6,}|\w++[@._-][\w@.-]{4,}|\w++@\w*)\Z"
).search


def mask_span(parsed: ParsedSpan, redactor: ValueRedactor, settings: Settings, hash_key: str) -> Span:
    raw, name = parsed.raw, redactor.name
    span = Span(
        run=raw.run,
        id=raw.id,
        parent=raw.parent,
        kind=raw.kind,
        name=name(raw.name) or "",
        started_at=raw.started_at,
        duration_s=raw.duration_s,
        order=raw.order,
        status=raw.status,
        retries=raw.retries,
        brake=raw.brake,
        effect=raw.effect,
        instrumentation=raw.instrumentation,
        tokens_in=raw.tokens_in,
        tokens_cached=raw.tokens_cached,
        tokens_cache_write=raw.tokens_cache_write,
        tokens_out=raw.tokens_out,
        cost=raw.cost,
        context_window=raw.context_window,
        finish_reason=raw.finish_reason,
        purpose=raw.purpose,
        model=raw.model and name(raw.model),
        requested_model=raw.requested_model and name(raw.requested_model),
        response_id=raw.response_id and redactor.id(raw.response_id),
        call_id=raw.call_id and redactor.id(raw.call_id),
        prompt=raw.prompt and name(raw.prompt),
        prompt_version=raw.prompt_version and name(raw.prompt_version),
        version=raw.version and name(raw.version),
        idempotency_key=raw.idempotency_key and name(raw.idempotency_key),
        hash_key=name(raw.hash_key) if raw.hash_key else hash_key,
    )
    _add_values(span, parsed, redactor)
    if raw.error or raw.rejection or raw.retry_reasons or raw.scores or parsed.notes:
        _add_annotations(span, parsed, redactor)
    if raw.asks is not None or raw.replies is not None or raw.sources is not None or raw.hosted_calls:
        mask_given_calls(span, parsed, redactor)
    if raw.kind == "model" and not raw.within_confidential:
        describe_turn(span, parsed, redactor, settings)
    elif raw.kind == "tool" and raw.effect is None and settings.tools:
        span.effect = settings.effect_of(raw.name)
    if not raw.is_from_sdk:  # the SDK sends spans in the order in which they end
        _link_late_documents(span, parsed, redactor)
    if raw.mask or redactor.state.private:
        _seal_private_values(raw, redactor)
    if raw.is_from_sdk:
        _trace_code_arguments(span, parsed, redactor)
    if raw.status in ("cancelled", "error") and span.output and not span.output.cut:
        _cut_before_half_a_value(span.output, redactor.state)
    _count_previews(span, redactor.state)
    return span


def _cut_before_half_a_value(output: Value, state: RunState) -> None:
    """A stream that broke off may end in the middle of a private value."""
    kept = without_unfinished_value(state.known, output.preview)
    if found := _UNFINISHED_SHAPE(kept, max(len(kept) - _LONGEST_SHAPE, 0)):
        kept = kept[: found.start()]
    if kept != output.preview:
        output.preview, output.cut = kept + CUT, True


def _count_previews(span: Span, state: RunState) -> None:
    """Shorten the previews of a very large run's later calls, since a run is read and shown whole."""
    values = [span.input, span.output, span.request]
    if span.kind == "model":
        values += [*(ask.input for ask in span.asks or ()), *(reply.output for reply in span.replies or ())]
    is_full = state.shown > _RUN_BYTES and span.kind != "run"
    for value in filter(None, values):
        if is_full:
            shorten(value, _SHORT_CHARS)
        state.shown += getsizeof(value.preview)
        if value.messages or value.documents:
            state.shown += sum([getsizeof(part.text) for part in texts_of(value)])


def mask_info(info: RunInfo, redactor: ValueRedactor) -> RunInfo:
    tags = (
        redactor.fields(read_object(info.tags, redactor.parser, redactor.state), _TAGS_CHARS)
        if info.tags
        else {}
    )
    return RunInfo(
        agent=redactor.name(info.agent),
        trigger=info.trigger,
        user=redactor.text(info.user, how=redactor.masker.identity) if info.user else None,
        session=redactor.name(info.session),
        env=redactor.name(info.env),
        version=redactor.name(info.version),
        tags={key: _scalar(tag) for key, tag in tags.items()},
        parent=redactor.name(info.parent),
        replay_of=redactor.name(info.replay_of),
        process=redactor.name(info.process),
        lost=info.lost,
        instrumented=info.instrumented,
    )


def _scalar(tag: Any) -> Any:
    return as_text(tag) if isinstance(tag, list | dict) else tag


def _add_values(span: Span, parsed: ParsedSpan, redactor: ValueRedactor) -> None:
    raw = parsed.raw
    if raw.confidential:
        span.input = withheld(parsed.input, "confidential") if parsed.input else None
        span.output = withheld(parsed.output, "confidential") if parsed.output else None
        return
    is_call = raw.kind in ("tool", "model")
    # A transcript's last messages are spans of their own.
    is_said = raw.kind == "run" or raw.parent is None or (raw.instrumentation == "transcript" and not is_call)
    # Other tracers give an agent its whole history. Its question and answer say what it did.
    has_turn = raw.instrumentation == "otel" and not is_call and is_said
    if parsed.input is not None:
        room = (
            MESSAGE_CHARS if raw.kind == "tool" or raw.purpose or (is_said and not is_call) else PREVIEW_CHARS
        )
        question = _taken_from(parsed.input, question_in, room, redactor) if has_turn else None
        span.input = question or redactor.value(
            parsed.input, room, "input" in raw.stand_ins, is_state=not is_call
        )
    if parsed.output is not None:
        room = MESSAGE_CHARS if is_said and not is_call else PREVIEW_CHARS
        room = 0 if raw.kind == "model" else room  # `describe_turn` takes the reply's words
        answer = _taken_from(parsed.output, answer_in, room, redactor) if has_turn else None
        span.output = answer or redactor.value(
            parsed.output, room, "output" in raw.stand_ins, is_state=not is_call
        )
        redactor.add_documents(span.output, parsed.output, parsed.documents)
    if parsed.request is not None:
        span.request = redactor.value(parsed.request, PREVIEW_CHARS, "request" in raw.stand_ins)
    for field, size in (raw.cut or {}).items():
        if value := getattr(span, field):  # its hash would be that of its beginning
            setattr(
                span,
                field,
                structs.replace(value, size=size, hash=None, items=None, not_kept="size", cut=True),
            )


def _taken_from(
    whole: Payload, take: Callable[[Any], str | None], room: int, redactor: ValueRedactor
) -> Value | None:
    """Describe the words that `take` finds in a history, and seal the history. None if it is not one."""
    if isinstance(whole, ParsedHistory):
        messages = [part.value for part in whole.since(0)]
        around = whole.envelope and whole.envelope.value
        words = take(around | {whole.field: messages} if around else messages)
    else:
        words = take(whole.value) if isinstance(whole, ParsedValue) else None
    if words is None:
        return None
    value = redactor.value(read_object(words, redactor.parser, redactor.state), room)
    if value and (sealed := redactor.value(whole, 0)) and not sealed.not_kept:
        value.history = sealed.hash
    return value


def _link_late_documents(span: Span, parsed: ParsedSpan, redactor: ValueRedactor) -> None:
    """Remember an answer's figures, or note on a retrieval's documents which of those they hold."""
    figures = redactor.state.untraced
    if span.kind == "model":
        figures.extend(untraced_figures(span))
    elif figures and span.output and span.output.documents:
        for shown, whole in zip(span.output.documents, parsed.documents, strict=False):
            shown.holds = figures_held(whole, span.started_at, figures) or None


def _add_annotations(span: Span, parsed: ParsedSpan, redactor: ValueRedactor) -> None:
    raw = parsed.raw
    if raw.error:
        frames = [
            redactor.text(frame, how=redactor.masker.error_text) for frame in raw.error.frames[-_MOST_FRAMES:]
        ]
        span.error = Failure(redactor.text(raw.error.type), redactor.message(raw.error.message), frames)
    span.rejection = masked_rejection(raw.rejection, redactor)
    _seal_error_text(span, raw, redactor)
    if raw.retry_reasons and not raw.confidential:
        span.retry_reasons = [redactor.message(reason) for reason in raw.retry_reasons[:_MOST_REASONS]]
    if raw.scores:
        span.scores = {redactor.text(name): score for name, score in raw.scores.items()}
    if parsed.notes and redactor.previews and not raw.within_confidential:
        span.notes = redactor.fields(parsed.notes, _NOTES_CHARS)


def _seal_error_text(span: Span, raw: RawSpan, redactor: ValueRedactor) -> None:
    """Seal the original error text if masking or cutting changed it, so a replay can raise the same error."""
    if raw.confidential:
        span.error = span.error and structs.replace(span.error, message="")
        span.rejection = span.rejection and structs.replace(span.rejection, reason="")
    elif raw.kind in ("tool", "model") and raw.is_from_sdk and (why := _why(raw)) != _why(span):
        redactor.keep_aside(why_handle(raw.id), why)


def _seal_private_values(raw: RawSpan, redactor: ValueRedactor) -> None:
    state = redactor.state
    values = state.private[state.private_sealed :]
    state.private_sealed += len(values)
    if raw.mask or values:
        redactor.keep_aside(
            private_handle(f"{raw.id}-{state.private_sealed}"), {"keys": raw.mask, "values": values}
        )


def _why(span: SpanFields) -> str:
    return span.rejection.reason if span.rejection else span.error.message if span.error else ""


def _trace_code_arguments(span: Span, parsed: ParsedSpan, redactor: ValueRedactor) -> None:
    """Find the sources of arguments that the run's own code chose. Only the SDK records enough for this."""
    raw, state = parsed.raw, redactor.state
    seen_values = state.seen_values = state.seen_values or SeenValues()
    if raw.kind == "run" and isinstance(raw.input, bytes):
        seen_values.add("user", raw.input)
    elif raw.kind == "model" and isinstance(raw.output, bytes):
        seen_values.add("code", raw.output)
    elif raw.kind == "tool":
        arguments = parsed.input
        if (
            isinstance(arguments, ParsedValue)
            and not raw.confidential
            and (raw.name, arguments.hash) not in state.asked
        ):
            span.sources = (
                argument_sources(seen_values.trace_call(arguments.value), arguments, raw.mask, redactor)
                or None
            )
        if isinstance(raw.output, bytes):
            seen_values.add("tool", raw.output, raw.name, raw.id)
