"""Reads files into the pipeline, a batch at a time."""

import hmac
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct, structs

from backtrail.ingest.exported import feedback_in
from backtrail.ingest.files.conversations import FoundConversation, conversation_in
from backtrail.ingest.files.opening import records_of
from backtrail.ingest.files.records import Record
from backtrail.ingest.files.span_formats import spans_in
from backtrail.ingest.files.transcripts import Transcript
from backtrail.ingest.otlp.requests import Received
from backtrail.ingest.span_data import Unreadable
from backtrail.llm.messages import is_history
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import RunInfo
from backtrail.trace.values import as_dict, canonical, objects
from backtrail.workspace import Workspace

_BATCH_BYTES = 4 * 2**20
_SPAN_BYTES = 1000  # a span's weight beside its values
_MAX_ENVELOPES = 2


class Skipped(Struct):
    where: str
    why: str


class Imported(Struct):
    runs: list[str]
    skipped: list[Skipped]


class Importer:
    def __init__(self, workspace: Workspace, agent: str | None = None) -> None:
        self._pipeline = workspace.pipeline
        self._secret = workspace.keys.hash_secret
        self._agent = agent
        self._is_run: dict[str, bool] = {}  # by trace id, in the order met
        self._skipped: list[Skipped] = []
        self._batch: list[RawSpan] = []
        self._weight = 0
        self._default_agent = ""
        self._copies: Counter[bytes] = Counter()

    @property
    def result(self) -> Imported:
        return Imported([trace for trace, is_run in self._is_run.items() if is_run], self._skipped)

    def read(self, file: io.BufferedReader, name: str, default_agent: str) -> None:
        """All that the file holds is stored on return."""
        self._default_agent = default_agent
        self._copies.clear()
        skipped, has_runs = len(self._skipped), False
        for where, value in _with_messages_joined(records_of(file)):
            has_runs |= self._take(f"{name}, {where}", value, _MAX_ENVELOPES)
            if self._weight > _BATCH_BYTES:
                self._write()
        self._write()
        if not has_runs and len(self._skipped) == skipped:
            self._skipped.append(Skipped(name, "it has no conversation, and no model, tool or agent span"))

    def _take(self, where: str, value: Any, envelopes: int) -> bool:
        """Whether the record had a part of some run."""
        try:
            if isinstance(value, Unreadable):
                raise value
            if (received := spans_in(value)) is not None:
                return self._add_received(where, received, value)
            by_id = _by_id(value) if envelopes else []
            if not by_id and (conversation := conversation_in(value)):
                self._name_odd_messages(where, conversation)
                return self._add(self._transcript(value, conversation))
            if not (envelopes and (inner := by_id or _enveloped(value))):
                raise Unreadable("it holds neither a list of chat messages nor spans in a known format")
        except Unreadable as error:
            self._skipped.append(Skipped(where, str(error)))
            return False
        return (
            sum(self._take(f"{where}, item {n}", item, envelopes - 1) for n, item in enumerate(inner, 1)) > 0
        )

    def _name_odd_messages(self, where: str, conversation: FoundConversation) -> None:
        odd = [number for number, item in enumerate(conversation.messages, 1) if not is_history([item])]
        if odd:
            why = f"it has no known role, so it is no turn or call{_and_more(len(odd))}"
            self._skipped.append(Skipped(f"{where}, message {odd[0]}", why))

    def _add_received(self, where: str, received: Received, record: Any) -> bool:
        if received.rejected:
            self._skipped.append(Skipped(where, received.why + _and_more(received.rejected)))
        for report in feedback_in(record):
            self._pipeline.write_feedback(report)
        for span in received.spans if self._agent else ():
            if span.info or span.parent is None:
                span.info = structs.replace(span.info or RunInfo(), agent=self._agent)
        return self._add(received.spans)

    def _transcript(self, record: Any, conversation: FoundConversation) -> Iterator[RawSpan]:
        """The id follows from the content, so that a second import doubles nothing, and is keyed, so that
        it confirms nobody's guess of that content. Equal records of one file are numbered."""
        try:
            content = canonical(record)
        except RecursionError:
            raise Unreadable("it is nested too deep") from None
        digest = hmac.digest(self._secret, b"transcript " + content, "sha256")
        self._copies[digest] += 1
        run = hmac.digest(digest, b"%d" % self._copies[digest], "sha256")[:16].hex()
        return Transcript(run, self._agent or conversation.agent or self._default_agent, conversation).spans()

    def _add(self, spans: Iterable[RawSpan]) -> bool:
        has_run = False
        for span in spans:
            has_run |= span.kind != "other"
            self._is_run[span.run] = span.kind != "other" or self._is_run.get(span.run, False)
            self._batch.append(span)
            self._weight += _weight(span)
            # A run is masked best as a whole, so only a very large one is split.
            if self._weight > 8 * _BATCH_BYTES:
                self._write()
        return has_run

    def _write(self) -> None:
        if self._batch:
            self._pipeline.write(self._batch)
        self._batch, self._weight = [], 0


def _and_more(count: int) -> str:
    return f" (and {count - 1} more)" if count > 1 else ""


def _weight(span: RawSpan) -> int:
    history = 8 * len(span.input) if type(span.input) is list else 0  # its messages are shared
    return (
        _SPAN_BYTES + history + sum(len(value) for value in (span.input, span.output) if type(value) is bytes)
    )


def _by_id(value: Any) -> list[Any]:
    """The records of an object such as `{"task-1": ..., "task-2": ...}`."""
    records = as_dict(value)
    keyed = all(type(item) in (dict, list) and any(map(str.isdigit, key)) for key, item in records.items())
    return list(records.values()) if keyed and len(records) > 1 else []


def _enveloped(value: Any) -> list[Any]:
    """The records in an envelope, such as `{"data": [...]}` or Tempo's `{"trace": {...}}`."""
    if type(value) is list:
        return objects(value)
    lists = [items for items in as_dict(value).values() if type(items) is list and items]
    inner = max((items for items in lists if type(items[0]) in (dict, list)), key=len, default=[])
    return inner or objects([as_dict(value).get("trace") or as_dict(value).get("result")])


def _with_messages_joined(records: Iterable[Record]) -> Iterator[Record]:
    """JSON Lines with one message on each line is one conversation."""
    chat: Record | None = None
    for record in records:
        if is_history([record.value]):
            chat = chat or Record(record.where, [])
            chat.value.append(record.value)
        elif not (chat and isinstance(record.value, Unreadable)):
            yield from (chat, record) if chat else (record,)
            chat = None
        else:
            yield record
    if chat:
        yield chat
