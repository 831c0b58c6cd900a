"""Describes a model call: its tool calls, the tool results it saw first, and the sources of its values."""

import re

from msgspec import structs

from backtrail.llm.messages import (
    Message,
    MessageCall,
    MessageResult,
    as_text,
    kind_of,
    read_reply,
    rejection_in,
)
from backtrail.processing.parsed_spans import ParsedSpan, read_object
from backtrail.processing.parsed_values import ParsedHistory, ParsedValue
from backtrail.processing.previews import preview_of, shortened
from backtrail.processing.values import NAME_CHARS, ValueRedactor
from backtrail.provenance import trace_turn, without_pieces
from backtrail.settings import Settings
from backtrail.trace.records import PREVIEW_CHARS, Rejection, Source, Span, ToolCall, ToolResult, Value
from backtrail.trace.values import decode, encode

_FIRST_SENTENCE = re.compile(r".*?(?:[.!?](?=\s)|\n|$)", re.DOTALL)


def describe_turn(span: Span, parsed: ParsedSpan, redactor: ValueRedactor, settings: Settings) -> None:
    raw, history, output = parsed.raw, parsed.input, parsed.output
    if isinstance(history, ParsedHistory) and raw.replies is None:
        span.replies = _tool_results(history, raw.mask, redactor, settings) or None
    if (
        not isinstance(output, ParsedValue)
        or span.output is None
        or (masked := redactor.masked(output)) is None
    ):
        return
    reply = read_reply(output.value)
    said = reply.text if masked is output.snapshot else read_reply(decode(masked)).text
    figures, arguments = _trace(parsed, reply)
    if raw.asks is None and reply.calls:
        span.asks = [
            _tool_call(call, sources, raw.mask, redactor, settings)
            for call, sources in zip(reply.calls, arguments, strict=True)
        ]
    if raw.sources is None and figures:
        span.sources = masked_sources(without_pieces(figures, said), raw.mask, redactor) or None
    if redactor.previews:
        span.output.preview = _decision(said, span.asks)[:PREVIEW_CHARS] or preview_of(masked)


def argument_sources(
    sources: list[Source], arguments: ParsedValue, keys: tuple[str, ...], redactor: ValueRedactor
) -> list[Source]:
    masked = redactor.masked(arguments) if sources else None
    if masked is None:
        return []
    if masked is arguments.snapshot:
        return masked_sources(sources, keys, redactor, clean=True)
    return masked_sources(without_pieces(sources, masked.decode(), arguments.value), keys, redactor)


def masked_sources(
    sources: list[Source], keys: tuple[str, ...], redactor: ValueRedactor, *, clean: bool = False
) -> list[Source]:
    """Mask the sources. `clean` means that their values come from a text that needed no masking."""
    quotable = redactor.previews and not redactor.state.confidential  # a detail may quote a tool's reply
    return [
        Source(
            redactor.name(source.argument),
            shortened(source.value if clean else _source_value(source, keys, redactor), NAME_CHARS)
            if redactor.previews
            else "",
            source.origin,
            redactor.name(source.tool),
            redactor.name(source.call),
            redactor.name(source.detail) if quotable else None,
            source.doubt,
        )
        for source in sources
    ]


def masked_rejection(rejection: Rejection | None, redactor: ValueRedactor) -> Rejection | None:
    if rejection is None:
        return None
    reason = redactor.message(rejection.reason)
    if rejection.kind != kind_of(rejection.reason):
        return Rejection(redactor.text(rejection.kind), reason)
    # A kind made from the raw reason may hold part of a personal value, which no detector would know.
    whole = redactor.text(rejection.reason, PREVIEW_CHARS, redactor.masker.error_text)
    return Rejection(kind_of(whole), reason)


def mask_given_calls(span: Span, parsed: ParsedSpan, redactor: ValueRedactor) -> None:
    """Mask tool calls, tool results and sources that arrived ready-made, as they do in an export."""
    raw = parsed.raw
    if raw.sources is not None:
        span.sources = masked_sources(raw.sources, raw.mask, redactor)
    if raw.asks is not None:
        span.asks = [
            structs.replace(
                ask,
                call_id=redactor.name(ask.call_id),
                name=redactor.text(ask.name),
                input=redactor.value(ask.input, arguments=True),
                sources=masked_sources(ask.sources, raw.mask, redactor),
            )
            for ask in raw.asks
        ]
    if raw.replies is not None:
        span.replies = [
            structs.replace(
                reply,
                call_id=redactor.name(reply.call_id),
                name=redactor.name(reply.name),
                output=redactor.value(reply.output),
                rejection=masked_rejection(reply.rejection, redactor),
            )
            for reply in raw.replies
        ]


def _trace(parsed: ParsedSpan, reply: Message) -> tuple[list[Source], list[list[Source]]]:
    given = parsed.input
    if isinstance(given, ParsedHistory):
        around = [Message("system", as_text(given.envelope.value))] if given.envelope else []
        context = around + [part.message for part in given.messages]
    elif isinstance(given, ParsedValue):
        context = [Message("user", as_text(given.value))]
    else:  # with its input unknown, no value can be said to come from nowhere
        return [], [[] for _ in reply.calls]
    request = parsed.request.snapshot if isinstance(parsed.request, ParsedValue) else None
    return trace_turn(context, reply, request)


def _tool_call(
    call: MessageCall,
    sources: list[Source],
    keys: tuple[str, ...],
    redactor: ValueRedactor,
    settings: Settings,
) -> ToolCall:
    arguments = read_object(call.arguments, redactor.parser, redactor.state, keys)
    redactor.state.asked.add((call.name, arguments.hash))
    return ToolCall(
        redactor.name(call.id),
        redactor.name(call.name) or "",
        redactor.value(arguments, arguments=True),
        argument_sources(sources, arguments, keys, redactor),
        settings.effect_of(call.name),
    )


def _tool_results(
    history: ParsedHistory, keys: tuple[str, ...], redactor: ValueRedactor, settings: Settings
) -> list[ToolResult]:
    start = history.new_from
    results: list[MessageResult] = [
        result for part in history.messages[start:] for result in part.message.results
    ]
    names = _called_names(history, start) if results else {}
    replies = []
    for result in results:
        name = result.name or names.get(result.id)
        output: Value | None = redactor.value(
            read_object(result.content, redactor.parser, redactor.state, keys)
        )
        rejection = masked_rejection(rejection_in(result), redactor)
        effect = settings.effect_of(name) if name else None
        replies.append(ToolResult(redactor.name(result.id), redactor.name(name), output, rejection, effect))
    return replies


def _called_names(history: ParsedHistory, end: int) -> dict[str | None, str]:
    """Map call ids to tool names for the model's last turn, which may span several messages."""
    names: dict[str | None, str] = {}
    while end and (message := history.messages[end - 1].message).role == "assistant":
        names |= {call.id: call.name for call in message.calls}
        end -= 1
    return names


def _decision(said: str, asks: list[ToolCall] | None) -> str:
    if not asks:
        return said
    sentence = _FIRST_SENTENCE.match(said.strip()[:PREVIEW_CHARS])
    calls = ", ".join(f"{ask.name}({ask.input.preview if ask.input else ''})" for ask in asks)
    return f"{shortened(sentence[0].strip(), NAME_CHARS) if sentence else ''} → {calls}".strip()


def _source_value(source: Source, keys: tuple[str, ...], redactor: ValueRedactor) -> str:
    """Mask a source's value under its argument's keys, as it is masked in the call itself."""
    if not source.argument:
        return redactor.text(source.value)
    nested: object = source.value
    path = re.findall(r"[^.\[\]]+(?![^\[]*\])", source.argument)
    for key in reversed(path):
        nested = {key: nested}
    nested = decode(redactor.masked(redactor.parser.part(encode(nested), keys)) or b'""')
    for _ in path:
        if isinstance(nested, dict) and nested:
            nested = next(iter(nested.values()))
    return as_text(nested)
