"""Reads the session logs of OpenAI's Codex, which it calls rollouts."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.files.conversations import Conversation, LoggedMessage, time_in
from backtrail.ingest.files.records import Record
from backtrail.llm.messages import read_message
from backtrail.llm.usage import count, read_usage
from backtrail.trace.records import Stop
from backtrail.trace.values import as_dict

_LINE_TYPES = ("session_meta", "turn_context", "response_item", "event_msg", "compacted")
_STOPS: dict[str, Stop] = {"task_started": "answered", "turn_aborted": "cancelled", "error": "error"}


def matches(line: dict[str, Any]) -> bool:
    return line.get("type") in _LINE_TYPES and continues(line)


def continues(line: dict[str, Any]) -> bool:
    """Return whether a line belongs to the log around it. New versions keep adding types of lines."""
    return "type" in line and type(line.get("payload")) is dict


def read(records: Iterable[Record]) -> Iterator[Record]:
    """Yield a run for each session."""
    session: _CodexSession | None = None
    for where, line in records:
        if session is None or session.ends_before(line):
            yield from [session.record] if session else []
            session = _CodexSession(where, line)
        session.add(line)
    yield from [session.record] if session else []


class _CodexSession:
    def __init__(self, where: str, first: dict[str, Any]) -> None:
        about = first["payload"] if first["type"] == "session_meta" else {}
        # The id does not depend on later lines, so importing a log that has grown updates its run.
        self._chat = Conversation(
            identity=["codex", first],
            agent="codex",
            session=text(about.get("id")),
            started_at=time_in(first.get("timestamp")),
            tags=present(
                branch=text(as_dict(about.get("git")).get("branch")),
                cli_version=text(about.get("cli_version")),
            ),
        )
        self.record = Record(where, self._chat)
        self._model: str | None = None
        self._turn: LoggedMessage | None = None  # the first item of the latest turn
        self._in_turn = False
        self._usage: Counter[str] = Counter()  # of that turn
        self._total_output: Any = None
        if prompt := text(as_dict(about.get("base_instructions")).get("text")):
            self._chat.add(LoggedMessage({"role": "system", "content": prompt}, self._chat.started_at))

    def ends_before(self, line: dict[str, Any]) -> bool:
        """Return whether another session starts here. A fork also repeats its parent's first line."""
        is_start = line["type"] == "session_meta" and time_in(line.get("timestamp")) is not None
        return is_start and self._turn is not None and line["payload"].get("id") != self._chat.session

    def add(self, line: dict[str, Any]) -> None:
        payload = line["payload"]
        if line["type"] == "turn_context":
            self._model = text(payload.get("model")) or self._model
        elif line["type"] == "event_msg":
            self._add_event(str(payload.get("type")), payload)
        elif line["type"] == "response_item" and payload.get("type") != "ghost_snapshot":  # a git commit
            if payload.get("type") == "agent_message":  # from another agent
                payload = payload | {"type": "message", "role": "user"}
            self._add_item(
                LoggedMessage(payload, time_in(line.get("timestamp")), continues_turn=self._in_turn)
            )

    def _add_item(self, entry: LoggedMessage) -> None:
        self._in_turn = read_message(entry.message).role == "assistant"
        if self._in_turn and not entry.continues_turn:
            self._turn, self._usage = entry, Counter()
            entry.fields = present(model=self._model)
            self._chat.stop, self._chat.error = "answered", None
        self._chat.add(entry)

    def _add_event(self, kind: str, event: dict[str, Any]) -> None:
        if kind in _STOPS:
            self._chat.stop, self._chat.error = _STOPS[kind], text(event.get("message"))
        elif kind == "user_message":  # Codex sends its own context in the user's role before it
            self._chat.question = self._chat.question or text(event.get("message"))
        elif kind == "token_count" and (info := as_dict(event.get("info"))):
            # The event is sent again, unchanged, whenever the rate limits change.
            total = as_dict(info.get("total_token_usage")).get("output_tokens", info)
            if self._turn and total != self._total_output:
                used = as_dict(info.get("last_token_usage"))
                self._usage.update({name: count(tokens) or 0 for name, tokens in used.items()})
                self._turn.fields |= read_usage(dict(self._usage))
            self._total_output = total
