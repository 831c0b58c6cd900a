"""Parses a span's values and learns which private values they contain."""

from backtrail.processing.parsed_values import ParsedHistory, ParsedValue, ValueParser
from backtrail.processing.state import RunState
from backtrail.trace.raw import RawSpan, Snapshot
from backtrail.trace.records import Value
from backtrail.trace.values import encode

_LONGEST_ANSWER = 200  # bytes of a message that may be a bare answer, such as a name
_REPEATS = 100  # each run of a session tends to name the same few values again

Payload = ParsedValue | ParsedHistory | Value | None


class ParsedSpan:
    """A raw span with its values parsed.

    All spans of a run are parsed before any is masked, because a name that the last span has under a key must
    also be masked in the first span's text.
    """

    __slots__ = ("input", "notes", "output", "raw", "request")

    def __init__(self, raw: RawSpan, parser: ValueParser, state: RunState) -> None:
        if raw.sensitive and not state.sensitive.issuperset(raw.sensitive):
            added = [value for value in dict.fromkeys(raw.sensitive) if value not in state.sensitive]
            state.known.add_sensitive(added)
            state.sensitive.update(added)
            state.private.extend([value for value in added if value not in state.private[-_REPEATS:]])
        self.raw = raw
        self.input = _read(raw.input, raw, parser, state, raw.kind == "model")
        self.output: Payload = (  # a model's reply is one value, even if it looks like a long history
            learn(parser.part(raw.output, raw.mask), state)
            if raw.kind == "model" and isinstance(raw.output, bytes)
            else _read(raw.output, raw, parser, state)
        )
        self.request: Payload = (  # the same tool definitions, turn after turn
            learn(parser.part(raw.request, raw.mask, lasting=True), state)
            if isinstance(raw.request, bytes)
            else raw.request
        )
        self.notes = learn(parser.part(raw.notes, raw.mask), state) if raw.notes else None
        if raw.error:  # its paths and hosts must also go from the turn that reads the error
            parser.learn_error(raw.error.message, state.known)
        if raw.confidential:
            state.confidential = True
            for value in (raw.input, raw.output):
                if isinstance(value, bytes):
                    state.known.withhold(value, arguments=value is raw.input)


def learn(part: ParsedValue, state: RunState) -> ParsedValue:
    if part.scan is not None and (part.scan.handles or part.hash not in state.learnt):
        state.known.learn(part.scan)
        state.learnt.add(part.hash)
    return part


def read_object(
    value: object, parser: ValueParser, state: RunState, keys: tuple[str, ...] = ()
) -> ParsedValue:
    return learn(parser.part(encode(value), keys), state)


def _read(
    value: Snapshot | list[Snapshot] | Value | None,
    raw: RawSpan,
    parser: ValueParser,
    state: RunState,
    context: bool = False,
) -> Payload:
    if value is None or isinstance(value, Value):
        return value
    whole = parser.whole(value, raw.mask, context=context)
    if isinstance(whole, ParsedValue):
        return learn(whole, state)
    previous = None
    for part in whole.parts:
        if part.hash not in state.learnt:
            learn(part, state)
            if previous and part.size < _LONGEST_ANSWER:
                parser.learn_answer(previous.message, part.message, state.known)
        previous = part
    return whole
