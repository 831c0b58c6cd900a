"""Describes a model call: its tool calls, the tool results it saw first, and the sources of its values."""

import re
from itertools import islice

from msgspec import structs

from backtrail.llm.documents import read_documents
from backtrail.llm.finish import read_finish_reason
from backtrail.llm.messages import (
    Message,
    MessageCall,
    MessageResult,
    as_text,
    prompt_in,
    read_reply,
    system_prompt_in,
)
from backtrail.llm.pairing import pair_results
from backtrail.llm.providers import whole_response
from backtrail.llm.tool_results import rejection_in
from backtrail.processing.parsed_histories import ParsedHistory
from backtrail.processing.parsed_spans import ParsedSpan, read_object
from backtrail.processing.parsed_values import ParsedValue
from backtrail.processing.previews import NAME_CHARS, first_sentence, new_messages, preview_of
from backtrail.processing.values import ValueRedactor
from backtrail.provenance import trace_turn
from backtrail.provenance.arguments import MOST_ARGUMENTS
from backtrail.provenance.context import ContextIndex, ModelContext
from backtrail.settings import Settings
from backtrail.trace.paths import leaves
from backtrail.trace.records import (
    MESSAGE_CHARS,
    PREVIEW_CHARS,
    HostedCall,
    NewMessage,
    Rejection,
    Source,
    Span,
    SystemPrompt,
    ToolCall,
    ToolResult,
    Value,
)
from backtrail.trace.shortening import shortened
from backtrail.trace.symptoms import kind_of
from backtrail.trace.values import decode, encode

_AROUND_A_FIGURE = ".,;:!?()[]*\"'`|#$€£₺%"
_MAX_TRACED = 300_000  # values in a turn's input


def describe_turn(span: Span, parsed: ParsedSpan, redactor: ValueRedactor, settings: Settings) -> None:
    raw, history, output = parsed.raw, parsed.input, parsed.output
    if span.input and span.input.not_kept not in ("confidential", "masking"):
        _describe_input(span.input, parsed, redactor)
    if isinstance(history, ParsedHistory) and raw.replies is None:
        span.replies = _tool_results(history, raw.mask, redactor, settings) or None
        if span.input and span.replies and not (span.input.preview or raw.confidential):
            replies = (reply.output.preview for reply in span.replies if reply.output)
            span.input.preview = shortened("\n".join(filter(None, replies)), PREVIEW_CHARS)
    if not isinstance(output, ParsedValue) or span.output is None or span.output.not_kept == "masking":
        return
    response = whole_response(output.value)
    reply = read_reply(response)
    if (said := redactor.masked_words(output, reply.text, _reply_in)) is None:
        return
    figures, arguments = _trace(parsed, reply, redactor)
    if raw.asks is None and reply.calls:
        span.asks = [
            _tool_call(call, sources, raw.mask, redactor, settings)
            for call, sources in zip(reply.calls, arguments, strict=True)
        ]
    span.finish_reason = span.finish_reason or read_finish_reason(response)
    if reply.hosted_calls:  # what they found is mostly hidden from us, so no figure can be called unsourced
        span.hosted_calls = _hosted_calls(reply, raw.mask, redactor, settings)
    elif raw.sources is None and figures:
        readable = _readable(figures, said, first_sentence(said)[0] if reply.calls else said[:MESSAGE_CHARS])
        span.sources = masked_sources(readable, raw.mask, redactor, clean=True) or None
    if redactor.previews and not raw.confidential:
        span.output.preview, span.output.cut = _reply_preview(output, reply, said, redactor)
    if span.output.cut:
        span.output.text_hash = redactor.text_hash(reply.text)


def _readable(figures: list[Source], said: str, shown: str) -> list[Source]:
    """Leave out what masking removed, or a piece of an IBAN would be stored as a number.

    Past the preview, leave out pieces of words too: nothing would show them to belong to a value found later.
    """
    rest = _as_words(said) if said != shown else ""
    return [
        figure
        for figure in figures
        if figure.value in shown or (figure.value in said and _as_words(figure.value) in rest)
    ]


def _as_words(text: str) -> str:
    return " ".join(["", *(word.strip(_AROUND_A_FIGURE) for word in text.split()), ""])


def _reply_preview(
    output: ParsedValue, reply: Message, said: str, redactor: ValueRedactor
) -> tuple[str, bool]:
    if reply.calls:
        return first_sentence(said)
    if said:
        return preview_of(encode(said), MESSAGE_CHARS)
    return preview_of(redactor.masked(output) or b'""', PREVIEW_CHARS)


def _reply_in(output: object) -> Message:
    return read_reply(whole_response(output))


def _describe_input(value: Value, parsed: ParsedSpan, redactor: ValueRedactor) -> None:
    """Add the messages that are new to the model, and the size and hash of its system prompt."""
    given, request = parsed.input, parsed.request
    settings = [request.value] if isinstance(request, ParsedValue) else []
    if isinstance(given, ParsedHistory):
        sent, span = redactor.state.sent, parsed.raw.id
        # A slow call is described twice, open and ended, and must not take itself for an earlier one.
        if sent.get(given.messages_hash) == span:
            del sent[given.messages_hash]
        value.messages = new_messages(given, sent, redactor.words_of, redactor.text_hash)
        sent.setdefault(given.messages_hash, span)
        settings += [given.envelope.value] if given.envelope else []
        system = system_prompt_in(
            (part.message for part in islice(given.chat.messages, given.count)), settings
        )
    elif isinstance(given, ParsedValue):
        if whole := prompt_in(given.value):
            text = prompt_in(decode(redactor.masked(given) or b'""')) if redactor.previews else ""
            cut, text_hash = len(text) > MESSAGE_CHARS or not text, redactor.text_hash(whole)
            value.messages = [
                NewMessage("user", shortened(text, MESSAGE_CHARS), cut, 0, text_hash, text_hash)
            ]
        system = system_prompt_in((), [*settings, given.value])
    else:
        return
    if system:
        value.system = SystemPrompt(*redactor.parser.size_and_hash(system))


def argument_sources(
    sources: list[Source], arguments: ParsedValue, keys: tuple[str, ...], redactor: ValueRedactor
) -> list[Source]:
    masked = redactor.masked(arguments) if sources else None
    if masked is None:
        return []
    if masked is arguments.snapshot:
        return masked_sources(sources, keys, redactor, clean=True)
    # Each value is taken from the masked arguments, so it shows no more than they do.
    given, shown = (dict(islice(leaves(each), MOST_ARGUMENTS)) for each in (arguments.value, decode(masked)))
    kept = []
    for source in sources:
        if (path := source.argument or "") in shown:
            text = str(shown[path]).strip()
            if source.value.strip() == str(given.get(path)).strip():
                kept.append(structs.replace(source, value=text))
            elif source.value in text:
                kept.append(source)
    return masked_sources(kept, keys, redactor, clean=True)


def masked_sources(
    sources: list[Source], keys: tuple[str, ...], redactor: ValueRedactor, *, clean: bool = False
) -> list[Source]:
    """Mask the sources. `clean` means that their values have been masked already."""
    quotable = redactor.previews and not redactor.state.confidential  # a detail may quote a tool's reply
    return [
        Source(
            redactor.name(source.argument),
            shortened(source.value if clean else _source_value(source, keys, redactor), NAME_CHARS)
            if redactor.previews
            else "",
            source.origin,
            redactor.name(source.tool),
            redactor.id(source.call),
            redactor.name(source.detail) if quotable else None,
            source.doubt,
            redactor.name(source.document) if quotable else None,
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
        span.asks = [_masked_call(call, raw.mask, redactor) for call in raw.asks]
    if raw.replies is not None:
        span.replies = [_masked_result(result, redactor) for result in raw.replies]
    if raw.hosted_calls:
        span.hosted_calls = [
            HostedCall(
                _masked_call(hosted.call, raw.mask, redactor),
                hosted.result and _masked_result(hosted.result, redactor),
            )
            for hosted in raw.hosted_calls
        ]


def _masked_call(call: ToolCall, keys: tuple[str, ...], redactor: ValueRedactor) -> ToolCall:
    return structs.replace(
        call,
        call_id=redactor.name(call.call_id),
        name=redactor.text(call.name),
        input=redactor.value(call.input, MESSAGE_CHARS),
        sources=masked_sources(call.sources, keys, redactor),
    )


def _masked_result(result: ToolResult, redactor: ValueRedactor) -> ToolResult:
    return structs.replace(
        result,
        call_id=redactor.name(result.call_id),
        name=redactor.name(result.name),
        output=redactor.value(result.output),
        rejection=masked_rejection(result.rejection, redactor),
    )


def _trace(
    parsed: ParsedSpan, reply: Message, redactor: ValueRedactor
) -> tuple[list[Source], list[list[Source]]]:
    given = parsed.input
    if isinstance(given, ParsedHistory | ParsedValue) and _has_too_many_values(given):
        given = None
    request = parsed.request.snapshot if isinstance(parsed.request, ParsedValue) else None
    if isinstance(given, ParsedHistory):
        index = given.chat.context
        index.messages += [part.message for part in given.since(len(index.messages))]
        context = ModelContext(index, given.count, request, given.envelope and given.envelope.value)
    elif isinstance(given, ParsedValue):
        context = ModelContext(ContextIndex([Message("user", as_text(given.value))]), 1, request)
    else:  # with its input unknown, no value can be said to come from nowhere
        return [], [[] for _ in reply.calls]
    retrievals = redactor.state.retrievals
    return trace_turn(context, reply, retrievals.before(parsed.raw.started_at) if retrievals else ())


def _has_too_many_values(given: ParsedHistory | ParsedValue) -> bool:
    """Return whether indexing this input would take hundreds of megabytes. No model's context is so large."""
    if given.size <= 4 * _MAX_TRACED or given.too_large:
        return given.too_large
    return (given.commas if isinstance(given, ParsedHistory) else given.snapshot.count(b",")) > _MAX_TRACED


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
        redactor.id(call.id),
        redactor.name(call.name) or "",
        redactor.value(arguments, MESSAGE_CHARS),
        argument_sources(sources, arguments, keys, redactor),
        settings.effect_of(call.name),
    )


def _tool_results(
    history: ParsedHistory, keys: tuple[str, ...], redactor: ValueRedactor, settings: Settings
) -> list[ToolResult]:
    start = history.new_from
    results = [result for part in history.since(start) for result in part.message.results]
    if not results:
        return []
    names = {id(result): call.name for call, result in pair_results(history.since_turn(start))}
    return [
        _tool_result(result, result.name or names.get(id(result)), keys, redactor, settings)
        for result in results
    ]


def _tool_result(
    result: MessageResult,
    name: str | None,
    keys: tuple[str, ...],
    redactor: ValueRedactor,
    settings: Settings,
) -> ToolResult:
    content = read_object(result.content, redactor.parser, redactor.state, keys)
    if content.hash not in redactor.state.sealed:
        redactor.state.spanless.add(content.hash)
    output = redactor.value(content)
    if content.hash in redactor.state.spanless:
        redactor.add_documents(output, content, read_documents(content.value))
    return ToolResult(
        redactor.id(result.id),
        redactor.name(name),
        output,
        masked_rejection(rejection_in(result), redactor),
        settings.effect_of(name) if name else None,
    )


def _hosted_calls(
    reply: Message, keys: tuple[str, ...], redactor: ValueRedactor, settings: Settings
) -> list[HostedCall]:
    exchange = Message("assistant", calls=reply.hosted_calls), Message("tool", results=reply.hosted_results)
    results = {id(call): result for call, result in pair_results(exchange)}
    return [
        HostedCall(
            _tool_call(call, [], keys, redactor, settings),
            _tool_result(results[id(call)], call.name, keys, redactor, settings)
            if id(call) in results
            else None,
        )
        for call in reply.hosted_calls
    ]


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
