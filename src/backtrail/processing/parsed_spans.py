"""Parses a span's values and learns which private values they contain."""

from backtrail.llm.documents import RetrievedDocument, read_documents
from backtrail.llm.finish import read_finish_reason
from backtrail.llm.messages import read_reply
from backtrail.llm.providers import whole_response
from backtrail.privacy.detect.match import SECRET
from backtrail.privacy.masker import Masker
from backtrail.processing.learning import (
    learn_answer,
    learn_broken_off,
    learn_confidential,
    learn_confidential_calls,
    learn_error,
    learn_sensitive,
    learn_value,
)
from backtrail.processing.parsed_histories import ParsedHistory
from backtrail.processing.parsed_values import ParsedValue
from backtrail.processing.state import RunState
from backtrail.processing.value_parser import ValueParser
from backtrail.provenance.documents import Retrieval, Retrievals
from backtrail.trace.raw import RawSpan, Snapshot
from backtrail.trace.records import Value

_LONGEST_ANSWER = 200  # bytes of a message that may be a bare answer, such as a name

Payload = ParsedValue | ParsedHistory | Value | None


class ParsedSpan:
    """A raw span with its values parsed.

    All spans of a run are parsed before any is masked, because a name that the last span has under a key must
    also be masked in the first span's text.
    """

    __slots__ = ("documents", "input", "notes", "output", "raw", "request")

    def __init__(self, raw: RawSpan, parser: ValueParser, state: RunState) -> None:
        masker = _masker_of(parser)
        if raw.sensitive and not state.sensitive.issuperset(raw.sensitive):
            learn_sensitive(raw.sensitive, masker, state)
        if raw.credentials:
            state.known.add_found(dict.fromkeys(raw.credentials, SECRET))
        for labelled in raw.unstored:
            learn(parser.part(labelled, raw.mask), parser, state)
        self.raw = raw
        self.input = _read(raw.input, raw, parser, state, raw.kind == "model")
        self.output: Payload = (
            learn(parser.response(raw.output, raw.mask), parser, state)
            if raw.kind == "model" and isinstance(raw.output, bytes)
            else _read(raw.output, raw, parser, state, raw.instrumentation == "state")
        )
        self.request: Payload = (  # the same tool definitions, turn after turn
            learn(parser.part(raw.request, raw.mask, lasting=True), parser, state)
            if isinstance(raw.request, bytes)
            else raw.request
        )
        self.notes = learn(parser.part(raw.notes, raw.mask), parser, state) if raw.notes else None
        self.documents = _documents_in(self.output, raw)
        if self.documents:
            state.retrievals = state.retrievals or Retrievals()
            state.retrievals.add(Retrieval(raw.name, raw.id, self.documents, raw.started_at))
        if raw.error:
            learn_error(raw.error.message, raw.mask, masker, state)
        if raw.confidential_tools and raw.kind == "model" and isinstance(self.output, ParsedValue):
            reply = read_reply(whole_response(self.output.value))
            learn_confidential_calls([reply], raw.confidential_tools, masker, state)
        state.confidential |= raw.confidential
        if raw.confidential and not raw.within_confidential:
            for value in (raw.input, raw.output):
                if isinstance(value, bytes):
                    learn_confidential(value, masker, state, arguments=value is raw.input)
            for message in raw.error_messages():
                learn_confidential(message, masker, state, arguments=True)


def parse_spans(spans: list[RawSpan], parser: ValueParser, state: RunState) -> list[ParsedSpan]:
    parsed = [ParsedSpan(raw, parser, state) for raw in spans]
    for span in parsed:
        if isinstance(span.output, ParsedValue) and _was_cut_short(span.raw, span.output):
            learn_broken_off(span.output, state, is_from_model=span.raw.kind == "model")
    return parsed


def _was_cut_short(raw: RawSpan, output: ParsedValue) -> bool:
    if raw.status in ("cancelled", "error"):
        return True
    return raw.kind == "model" and (raw.finish_reason or read_finish_reason(output.value)) == "length"


def _documents_in(output: Payload, raw: RawSpan) -> list[RetrievedDocument]:
    if raw.confidential or not isinstance(output, ParsedValue):
        return []
    if raw.purpose in ("retriever", "reranker"):
        return read_documents(output.value, expected=True)
    may_retrieve = raw.kind == "tool" or (raw.kind == "step" and raw.is_from_sdk)
    return read_documents(output.value) if may_retrieve else []


def learn(part: ParsedValue, parser: ValueParser, state: RunState) -> ParsedValue:
    learn_value(part, _masker_of(parser), state)
    return part


def _masker_of(parser: ValueParser) -> Masker:
    assert parser.masker, "only a replay parses without a masker, and it learns nothing"
    return parser.masker


def read_object(
    value: object, parser: ValueParser, state: RunState, keys: tuple[str, ...] = ()
) -> ParsedValue:
    return learn(parser.encoded(value, keys), parser, state)


def _read(
    value: Snapshot | list[Snapshot] | Value | None,
    raw: RawSpan,
    parser: ValueParser,
    state: RunState,
    context: bool = False,
) -> Payload:
    if value is None or isinstance(value, Value):
        return value
    whole = parser.whole(value, raw.mask, context=context, owner=state.scope.key)
    if isinstance(whole, ParsedValue):
        return learn(whole, parser, state)
    chat = whole.chat
    for place in range(chat.learnt, whole.count):
        if (part := chat.messages[place]).hash not in state.learnt:
            learn(part, parser, state)
            if place and part.size < _LONGEST_ANSWER:
                learn_answer(chat.messages[place - 1].message, part.message, _masker_of(parser), state)
    if raw.confidential_tools and chat.learnt < whole.count:
        messages = whole.since_turn(chat.learnt)
        learn_confidential_calls(messages, raw.confidential_tools, _masker_of(parser), state)
    chat.learnt = max(chat.learnt, whole.count)
    if whole.envelope:
        learn(whole.envelope, parser, state)
    return whole
