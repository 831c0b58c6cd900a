"""Lists the formats that `import` reads. A record is recognised by its shape, or refused."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from typing import Any, NamedTuple

from backtrail.ingest.files import (
    adk,
    chat_exports,
    chats,
    claude_code,
    codex,
    gemini_cli,
    jaeger,
    langfuse,
    langsmith,
    mlflow,
    span_lists,
    spans,
)
from backtrail.ingest.files.conversations import Conversation
from backtrail.ingest.files.records import NOT_JSON, LargeObject, Record
from backtrail.ingest.otlp.requests import Received
from backtrail.ingest.span_data import Unreadable
from backtrail.llm.messages import is_history, parse_embedded_json
from backtrail.trace.values import as_dict

Reader = Callable[[Iterable[Record]], Iterator[Record]]
"""Takes consecutive records of one format. Yields each `Conversation`, `Received`, `Feedback` or error."""


class Format(NamedTuple):
    name: str
    matches: Callable[[Any], bool]
    read: Reader
    continues: Callable[[dict[str, Any]], bool] | None = None
    """For a log: whether a line that follows one of its own belongs to it too."""
    parts: str | None = None
    """The key of a list whose items can be read one at a time, if the whole record is too large."""


def _each(read: Callable[[Any], Any]) -> Reader:
    """Return a reader for a format whose records stand alone. `read` returns one result or several."""

    def read_one(where: str, value: Any) -> Iterator[Record]:
        try:
            results = read(value)
            for result in [results] if isinstance(results, Conversation | Received) else results:
                if isinstance(result, Record):
                    yield Record(f"{where}, {result.where}", result.value)
                else:
                    yield Record(where, result)
        except Unreadable as error:
            yield Record(where, error)

    def read_all(records: Iterable[Record]) -> Iterator[Record]:
        for where, value in records:
            yield from read_one(where, value)
            if isinstance(value, dict | list):
                value.clear()  # the generators around this one still hold it while the next record is read

    return read_all


def _objects(matches: Callable[[dict[str, Any]], bool]) -> Callable[[Any], bool]:
    return lambda record: type(record) is dict and matches(record)


# The first that matches wins.
_PROGRAMS = (
    Format("OTLP and Tempo", spans.is_otlp, _each(spans.read_otlp), parts="batches"),
    Format("Jaeger", _objects(jaeger.matches), _each(jaeger.read), parts="spans"),
    Format("Langfuse", _objects(langfuse.matches), _each(langfuse.read), parts="observations"),
    Format("LangSmith", _objects(langsmith.matches), langsmith.read),
    Format("MLflow", _objects(mlflow.matches), _each(mlflow.read), parts="spans"),
    Format("lists of spans", _objects(span_lists.matches), _each(span_lists.read), parts="spans"),
    Format("Claude Code", _objects(claude_code.matches), claude_code.read, claude_code.continues),
    Format("Codex", _objects(codex.matches), codex.read, codex.continues),
    Format(
        "Gemini CLI", _objects(gemini_cli.is_session), gemini_cli.read_sessions, gemini_cli.continues_session
    ),
    Format(
        "Gemini CLI", _objects(gemini_cli.is_stream), gemini_cli.read_streams, gemini_cli.continues_stream
    ),
    Format("ADK", _objects(adk.is_session), _each(adk.read_session)),
    Format("ADK", _objects(adk.is_event), adk.read_events),
    Format("tau2-bench", _objects(chat_exports.is_tau2), _each(chat_exports.read_tau2), parts="simulations"),
    Format("Inspect", _objects(chat_exports.is_inspect), _each(chat_exports.read_inspect), parts="samples"),
    Format("Bedrock logs", _objects(chat_exports.is_bedrock_log), _each(chat_exports.read_bedrock_log)),
)
_CHATS = (
    Format("chat messages", is_history, _each(chats.read_list)),
    Format("chat messages", chats.is_message, chats.read_lines, chats.is_between_messages),
    Format("chat messages", _objects(chats.matches_record), _each(chats.read_record)),
)
FORMAT_NAMES = tuple(dict.fromkeys(known.name for known in (*_CHATS, *_PROGRAMS)))

_SUPPORTED = f"These formats are read: {', '.join(FORMAT_NAMES)}"
_MAX_ENVELOPES = 3
_TRACE_KEYS = {"trace_id", "traceId", "root_span_id"}
_SPAN_KEYS = {"span_id", "spanId", "span_parents", "parent_id", "parentId", "parent_span_id", "parentSpanId"}


def read_records(records: Iterable[Record], skip: Callable[[Record], None]) -> Iterator[Record]:
    """Yield what the records hold. Those that cannot be read at all go to `skip`."""
    for known, group in groupby(_recognised(records, skip), lambda pair: pair[0]):
        if known:
            yield from known.read(record for _, record in group)


def _recognised(
    records: Iterable[Record], skip: Callable[[Record], None], envelopes: int = _MAX_ENVELOPES
) -> Iterator[tuple[Format | None, Record]]:
    """Yield each record with its format, out of any envelope. None marks the end of a log."""
    previous: Format | None = None
    for record in records:
        where, value = record
        if isinstance(value, Unreadable):  # a damaged line does not end the log around it
            skip(Record(where, f"{NOT_JSON}. {_SUPPORTED}") if str(value) == NOT_JSON else record)
        elif known := _format_of(value, previous):
            previous = known
            yield known, record
        elif (
            envelopes
            and not _is_foreign_span(value)
            and (first := next(inner := _inner_records(record), None))
        ):
            previous = None
            yield None, record
            yield from _recognised(chain([first], inner), skip, envelopes - 1)
            yield None, record
        else:
            skip(Record(where, f"its format is not recognised. {_SUPPORTED}"))
            if previous in _CHATS:  # it may be the heading of the next conversation
                yield None, record


def _format_of(value: Any, previous: Format | None) -> Format | None:
    if program := _program_of(value):
        return program
    if previous and previous.continues and type(value) is dict and previous.continues(value):
        return previous
    if _is_foreign_span(value) or (_wraps_program(value) and not _is_plainly_chat(value)):
        return None
    return next((known for known in _CHATS if known.matches(value)), None)


def _program_of(value: Any) -> Format | None:
    return next((known for known in _PROGRAMS if known.matches(value)), None)


def _wraps_program(value: Any) -> bool:
    return any(_program_of(inner) for inner in as_dict(value).values() if type(inner) is dict)


def _is_foreign_span(value: Any) -> bool:
    """Return whether this is a span of an unknown tracer. Read as chats, one trace would become many runs."""
    keys = as_dict(value).keys()
    return bool(keys & _TRACE_KEYS and keys & _SPAN_KEYS) and not _is_plainly_chat(value)


def _is_plainly_chat(value: Any) -> bool:
    return chats.is_message(value) or is_history(as_dict(value).get("messages"))


def _holds_records(value: Any, depth: int = _MAX_ENVELOPES) -> bool:
    if _program_of(value) or any(chats.find_conversations(value)):
        return True
    inner = value if type(value) is list else as_dict(value).values()
    return depth > 0 and any(_holds_records(each, depth - 1) for each in inner if type(each) in (list, dict))


def _inner_records(record: Record) -> Iterator[Record]:
    """Yield the records in an envelope, such as `{"data": [...]}` or `{"task-1": ..., "task-2": ...}`."""
    where, value = record
    if isinstance(value, LargeObject):
        yield from _parts_of(where, value)
    elif _is_list_of_records(value):
        yield from _items(where, value)
    elif type(value) is dict:
        fields = {key: inner for key, inner in value.items() if _holds_records(inner)}
        lists = [key for key, inner in fields.items() if _is_list_of_records(inner)]
        for key, inner in fields.items():
            place = f"{where}, {chats.field_name(key)}"
            if key in lists:
                yield from _items(where if len(lists) == 1 else place, inner)
            elif lists and not _program_of(inner):  # beside a list of records, it may be a prompt's examples
                yield Record(place, Unreadable(chats.LEFT_OUT))
            else:
                yield Record(place, parse_embedded_json(inner))


def _is_list_of_records(value: Any) -> bool:
    return type(value) is list and not is_history(value) and any(map(_holds_records, value))


def _items(where: str, items: list[Any]) -> Iterator[Record]:
    return (Record(f"{where}, item {number}", item) for number, item in enumerate(items, 1))


def _parts_of(where: str, large: LargeObject) -> Iterator[Record]:
    """Yield the items of a large object's list one at a time, if that gives the same as reading it whole."""
    first = next(large.items)
    items = chain([first], large.items)
    known = _program_of(large.rest | {large.key: [first.value]})
    if known and known.parts == large.key:
        for place, item in items:
            yield Record(place, item if isinstance(item, Unreadable) else large.rest | {large.key: [item]})
    elif (
        known
        or chats.is_message(first.value)
        or _holds_records(large.rest)
        or not _holds_records(first.value)
    ):
        yield Record(where, Unreadable(large.problem))
    else:
        yield from items
