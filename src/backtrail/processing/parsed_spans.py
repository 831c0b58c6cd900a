"""The first pass over a run's spans: read their values, and learn what in them is personal."""

from backtrail.processing.parsed_values import ParsedHistory, ParsedValue, ValueParser
from backtrail.processing.state import RunState
from backtrail.trace.raw import RawSpan, Snapshot
from backtrail.trace.records import Value
from backtrail.trace.values import encode

_REPEATS = 100  # each run of a session tends to name the same few values again

Whole = ParsedValue | ParsedHistory | Value | None


class ParsedSpan:
    """A raw span with its values read. All of a run's are made before any is masked, since a name that
    the last span gives under a key must also go from the first span's prose."""

    __slots__ = ("input", "notes", "output", "raw", "request")

    def __init__(self, raw: RawSpan, reader: ValueParser, state: RunState) -> None:
        if raw.sensitive and len(raw.sensitive) > state.sensitive:
            added = raw.sensitive[state.sensitive :]
            state.memory.add_sensitive(added)
            state.sensitive += len(added)
            state.private += [value for value in added if value not in state.private[-_REPEATS:]]
        self.raw = raw
        self.input = _read(raw.input, raw, reader, state, raw.kind == "model")
        self.output = _read(raw.output, raw, reader, state)
        self.request: Whole = (  # the same tool definitions, turn after turn
            learn(reader.part(raw.request, raw.mask, lasting=True), state)
            if isinstance(raw.request, bytes)
            else raw.request
        )
        self.notes = learn(reader.part(raw.notes, raw.mask), state) if raw.notes else None
        if raw.error:  # its paths and hosts must also go from the turn that reads the error
            reader.learn_error(raw.error.message, state.memory)
        if raw.confidential:
            state.confidential = True
            for value in (raw.input, raw.output):
                if isinstance(value, bytes):
                    state.memory.withhold(value, arguments=value is raw.input)


def learn(part: ParsedValue, state: RunState) -> ParsedValue:
    if part.scan is not None and (part.scan.handles or part.hash not in state.learnt):
        state.memory.learn(part.scan)
        state.learnt.add(part.hash)
    return part


def read_object(
    value: object, reader: ValueParser, state: RunState, keys: tuple[str, ...] = ()
) -> ParsedValue:
    return learn(reader.part(encode(value), keys), state)


def _read(
    value: Snapshot | list[Snapshot] | Value | None,
    raw: RawSpan,
    reader: ValueParser,
    state: RunState,
    context: bool = False,
) -> Whole:
    if value is None or isinstance(value, Value):
        return value
    whole = reader.whole(value, raw.mask, context=context)
    if isinstance(whole, ParsedValue):
        return learn(whole, state)
    for part in whole.parts:
        if part.hash not in state.learnt:
            learn(part, state)
    return whole
