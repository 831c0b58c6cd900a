"""Stores the runs that files hold, a batch at a time, and lists what was skipped."""

import hmac
import io
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct, structs

from backtrail.ingest.batches import BATCH_BYTES, span_size, write_in_batches
from backtrail.ingest.files.conversations import Conversation
from backtrail.ingest.files.formats import read_records
from backtrail.ingest.files.opening import records_of
from backtrail.ingest.files.records import Record
from backtrail.ingest.files.transcripts import Transcript
from backtrail.ingest.otlp.requests import Received
from backtrail.llm.messages import is_history
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Feedback, RunInfo
from backtrail.trace.values import canonical
from backtrail.workspace import Workspace

_MAX_WAITING = 4 * BATCH_BYTES  # a run is masked best as a whole, so only a very large one is split
_NO_RUNS = "it has no conversation, and no model, tool or agent span"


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
        self._is_run: dict[str, bool] = {}  # by trace id, in the order of the files
        self._skipped: list[Skipped] = []
        self._traces_by_file: dict[str, set[str]] = {}  # of the files in which nothing was skipped
        self._waiting: list[RawSpan] = []
        self._waiting_size = 0
        self._waiting_messages: set[bytes] = set()

    @property
    def result(self) -> Imported:
        """A file without runs counts as skipped, unless it adds to the runs of another file."""
        empty = [
            name for name, traces in self._traces_by_file.items() if not any(map(self._is_run.get, traces))
        ]
        return Imported(
            [trace for trace, is_run in self._is_run.items() if is_run],
            [*self._skipped, *(Skipped(name, _NO_RUNS) for name in empty)],
        )

    def read(self, file: io.BufferedReader, name: str, default_agent: str) -> None:
        """Import a file. All of it is stored when this returns."""

        def skip(record: Record) -> None:
            self._skipped.append(Skipped(f"{name}, {record.where}", str(record.value)))
            self._traces_by_file.pop(name, None)

        traces = self._traces_by_file[name] = set()
        copies: Counter[bytes] = Counter()
        for where, found in read_records(records_of(file), skip):
            if problem := _problem_with(Record(where, found)):
                skip(problem)
            if isinstance(found, Feedback):
                self._pipeline.write_feedback(found)
            elif isinstance(found, Received):
                self._add(_drained(self._with_agent(found.spans)), traces)
            elif isinstance(found, Conversation) and not found.refusal:
                agent = self._agent or found.agent or default_agent
                self._add(Transcript(self._run_id(found, copies), agent, found).spans(), traces)
            del found  # or it would stay in memory beside the next record
            if self._waiting_size > BATCH_BYTES:
                self._write()
        self._write()

    def _with_agent(self, spans: list[RawSpan]) -> list[RawSpan]:
        for span in spans if self._agent else ():
            if span.info or span.parent is None:
                span.info = structs.replace(span.info or RunInfo(), agent=self._agent)
        return spans

    def _run_id(self, conversation: Conversation, copies: Counter[bytes]) -> str:
        """Return an id made from the content, so that a second import doubles nothing.

        It is keyed, so nobody can use it to confirm a guess of the content. Equal records of one file are
        numbered.
        """
        content_hash = hmac.new(self._secret, b"transcript ", "sha256")
        content_hash.update(canonical(conversation.identity))
        key = content_hash.digest()
        copies[key] += 1
        return hmac.digest(key, b"%d" % copies[key], "sha256")[:16].hex()

    def _add(self, spans: Iterable[RawSpan], traces: set[str]) -> None:
        for span in spans:
            traces.add(span.run)
            self._is_run[span.run] = span.kind != "other" or self._is_run.get(span.run, False)
            self._waiting.append(span)
            self._waiting_size += span_size(span, self._waiting_messages)
            if self._waiting_size > _MAX_WAITING:
                self._write()

    def _write(self) -> None:
        if is_large := self._waiting_size > 2 * BATCH_BYTES:
            self._pipeline.make_room()
        write_in_batches(self._pipeline, self._waiting)
        self._waiting, self._waiting_size, self._waiting_messages = [], 0, set()
        if is_large:  # the next record may be as large
            self._pipeline.make_room()


def _drained(spans: list[RawSpan]) -> Iterator[RawSpan]:
    """Yield the spans and take each out of the list, so that it is freed once it is stored."""
    spans.reverse()
    while spans:
        yield spans.pop()


def _problem_with(record: Record) -> Record | None:
    """Return the place and the reason, if a part or all of what a reader found cannot be imported."""
    where, found = record
    if isinstance(found, Received):
        return Record(where, found.why + _and_more(found.rejected)) if found.rejected else None
    if not isinstance(found, Conversation):
        return None if isinstance(found, Feedback) else record
    if found.refusal:
        return Record(where, found.refusal)
    if odd := [number for number, entry in enumerate(found.entries, 1) if not is_history([entry.message])]:
        why = f"its role is not known, so it is stored but is not a turn or a call{_and_more(len(odd))}"
        return Record(f"{where}, message {odd[0]}", why)
    return None


def _and_more(count: int) -> str:
    return f" (and {count - 1} more)" if count > 1 else ""
