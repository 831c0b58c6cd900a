"""What a model call decided, which tool replies it was the first to see, and what its words rest on."""

import re

from msgspec import structs

from backtrail.pipeline.cutter import NAME_CHARS, Cutter
from backtrail.pipeline.parts import History, Part
from backtrail.pipeline.previews import preview_of, shortened
from backtrail.pipeline.reading import Reading, read_object
from backtrail.pipeline.sources import trace_turn, without_pieces
from backtrail.settings import Settings
from backtrail.trace.messages import Call, Message, Result, as_text, kind_of, read_reply, rejection_in
from backtrail.trace.records import PREVIEW_CHARS, Ask, Rejection, Reply, Source, Span, Value
from backtrail.trace.values import decode, encode

_FIRST_SENTENCE = re.compile(r".*?(?:[.!?](?=\s)|\n|$)", re.DOTALL)


def describe_turn(span: Span, reading: Reading, cutter: Cutter, settings: Settings) -> None:
    raw, history, output = reading.raw, reading.input, reading.output
    if isinstance(history, History) and raw.replies is None:
        span.replies = _replies(history, raw.mask, cutter, settings) or None
    if not isinstance(output, Part) or span.output is None or (masked := cutter.masked(output)) is None:
        return
    reply = read_reply(output.value)
    said = reply.text if masked is output.snapshot else read_reply(decode(masked)).text
    figures, arguments = _trace(reading, reply)
    if raw.asks is None and reply.calls:
        span.asks = [
            _ask(call, sources, raw.mask, cutter, settings)
            for call, sources in zip(reply.calls, arguments, strict=True)
        ]
    if raw.sources is None and figures:
        span.sources = masked_sources(without_pieces(figures, said), raw.mask, cutter) or None
    if cutter.previews:
        span.output.preview = _decision(said, span.asks)[:PREVIEW_CHARS] or preview_of(masked)


def argument_sources(
    sources: list[Source], arguments: Part, keys: tuple[str, ...], cutter: Cutter
) -> list[Source]:
    masked = cutter.masked(arguments) if sources else None
    if masked is None:
        return []
    if masked is arguments.snapshot:
        return masked_sources(sources, keys, cutter, clean=True)
    return masked_sources(without_pieces(sources, masked.decode(), arguments.value), keys, cutter)


def masked_sources(
    sources: list[Source], keys: tuple[str, ...], cutter: Cutter, *, clean: bool = False
) -> list[Source]:
    """`clean` says that the values come from a text in which nothing had to be masked."""
    quotable = cutter.previews and not cutter.state.confidential  # a detail may quote a tool's reply
    return [
        Source(
            cutter.name(source.argument),
            shortened(source.value if clean else _source_value(source, keys, cutter), NAME_CHARS)
            if cutter.previews
            else "",
            source.origin,
            cutter.name(source.tool),
            cutter.name(source.call),
            cutter.name(source.detail) if quotable else None,
            source.doubt,
        )
        for source in sources
    ]


def masked_rejection(rejection: Rejection | None, cutter: Cutter) -> Rejection | None:
    if rejection is None:
        return None
    reason = cutter.message(rejection.reason)
    if rejection.kind != kind_of(rejection.reason):
        return Rejection(cutter.text(rejection.kind), reason)
    # A kind made from the raw reason may hold part of a personal value, which no detector would know.
    whole = cutter.text(rejection.reason, PREVIEW_CHARS, cutter.masker.error_text)
    return Rejection(kind_of(whole), reason)


def carried_over(span: Span, reading: Reading, cutter: Cutter) -> None:
    """Asks, replies and sources that came ready-made, as in an export, are masked like all else."""
    raw = reading.raw
    if raw.sources is not None:
        span.sources = masked_sources(raw.sources, raw.mask, cutter)
    if raw.asks is not None:
        span.asks = [
            structs.replace(
                ask,
                call_id=cutter.name(ask.call_id),
                name=cutter.text(ask.name),
                input=cutter.value(ask.input, arguments=True),
                sources=masked_sources(ask.sources, raw.mask, cutter),
            )
            for ask in raw.asks
        ]
    if raw.replies is not None:
        span.replies = [
            structs.replace(
                reply,
                call_id=cutter.name(reply.call_id),
                name=cutter.name(reply.name),
                output=cutter.value(reply.output),
                rejection=masked_rejection(reply.rejection, cutter),
            )
            for reply in raw.replies
        ]


def _trace(reading: Reading, reply: Message) -> tuple[list[Source], list[list[Source]]]:
    given = reading.input
    if isinstance(given, History):
        around = [Message("system", as_text(given.envelope.value))] if given.envelope else []
        context = around + [part.message for part in given.messages]
    elif isinstance(given, Part):
        context = [Message("user", as_text(given.value))]
    else:  # with its input unknown, no value can be said to come from nowhere
        return [], [[] for _ in reply.calls]
    request = reading.request.snapshot if isinstance(reading.request, Part) else None
    return trace_turn(context, reply, request)


def _ask(call: Call, sources: list[Source], keys: tuple[str, ...], cutter: Cutter, settings: Settings) -> Ask:
    arguments = read_object(call.arguments, cutter.reader, cutter.state, keys)
    cutter.state.asked.add((call.name, arguments.hash))
    return Ask(
        cutter.name(call.id),
        cutter.name(call.name) or "",
        cutter.value(arguments, arguments=True),
        argument_sources(sources, arguments, keys, cutter),
        settings.effect_of(call.name),
    )


def _replies(history: History, keys: tuple[str, ...], cutter: Cutter, settings: Settings) -> list[Reply]:
    start = history.news_from
    results: list[Result] = [result for part in history.messages[start:] for result in part.message.results]
    names = _called_names(history, start) if results else {}
    replies = []
    for result in results:
        name = result.name or names.get(result.id)
        output: Value | None = cutter.value(read_object(result.content, cutter.reader, cutter.state, keys))
        rejection = masked_rejection(rejection_in(result), cutter)
        effect = settings.effect_of(name) if name else None
        replies.append(Reply(cutter.name(result.id), cutter.name(name), output, rejection, effect))
    return replies


def _called_names(history: History, end: int) -> dict[str | None, str]:
    """The calls of the model's last turn, which some formats spread over several messages."""
    names: dict[str | None, str] = {}
    while end and (message := history.messages[end - 1].message).role == "assistant":
        names |= {call.id: call.name for call in message.calls}
        end -= 1
    return names


def _decision(said: str, asks: list[Ask] | None) -> str:
    if not asks:
        return said
    sentence = _FIRST_SENTENCE.match(said.strip()[:PREVIEW_CHARS])
    calls = ", ".join(f"{ask.name}({ask.input.preview if ask.input else ''})" for ask in asks)
    return f"{shortened(sentence[0].strip(), NAME_CHARS) if sentence else ''} → {calls}".strip()


def _source_value(source: Source, keys: tuple[str, ...], cutter: Cutter) -> str:
    """Masked under its argument's keys, as in the call itself."""
    if not source.argument:
        return cutter.text(source.value)
    nested: object = source.value
    path = re.findall(r"[^.\[\]]+(?![^\[]*\])", source.argument)
    for key in reversed(path):
        nested = {key: nested}
    nested = decode(cutter.masked(cutter.reader.part(encode(nested), keys)) or b'""')
    for _ in path:
        if isinstance(nested, dict) and nested:
            nested = next(iter(nested.values()))
    return as_text(nested)
