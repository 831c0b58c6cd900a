"""Reads Claude Code's session logs, and what it prints with `--output-format stream-json`."""

from collections.abc import Iterable, Iterator
from typing import Any

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.files.conversations import FREE_TURN, Conversation, LoggedMessage, time_in
from backtrail.ingest.files.records import Record
from backtrail.llm.messages import is_history, read_message
from backtrail.trace.records import Failure, Stop
from backtrail.trace.values import as_dict

# Lines without a message that may come first in a log, each with a field that it always has.
_OPENING_LINES = {
    "summary": "leafUuid",
    "file-history-snapshot": "snapshot",
    "queue-operation": "operation",
    "progress": "uuid",
    "attachment": "uuid",
    "system": "subtype",
}
_REPEATS = 100  # some versions write a reply's earlier blocks again on each of its lines
_STOPS: dict[str | None, Stop] = {"error_max_turns": "turns", "error_max_budget_usd": "budget"}


def matches(line: dict[str, Any]) -> bool:
    if _has_message(line):
        return _session_of(line) is not None
    if _OPENING_LINES.get(str(line.get("type")), "") in line:
        return True
    # A setting or a title, such as `{"type": "custom-title", "sessionId": ..., "customTitle": ...}`
    is_flat = len(line) <= 4 and not any(type(value) in (list, dict) for value in line.values())
    return is_flat and line.keys() >= {"type", "sessionId"} and not is_history([line])


def continues(line: dict[str, Any]) -> bool:
    """Return whether a line belongs to the log around it. New versions keep adding types of lines."""
    has_messages = "messages" in line or "role" in as_dict(line.get("message"))
    return "type" in line and not has_messages and (_session_of(line) is not None or "messageId" in line)


def read(records: Iterable[Record]) -> Iterator[Record]:
    """Yield a run for each session, and for each sub-agent that has a log of its own."""
    session: _ClaudeCodeSession | None = None
    for where, line in records:
        if _has_message(line):
            if session is None or not session.includes(line):
                yield from [session.record] if session else []
                session = _ClaudeCodeSession(where, line)
            session.add(line)
        elif session:
            session.add_other(line)
    yield from [session.record] if session else []


class _ClaudeCodeSession:
    def __init__(self, where: str, first: dict[str, Any]) -> None:
        self._key = _session_of(first), first.get("agentId")
        self._lines: set[str | None] = set()
        self._replies: dict[str, LoggedMessage] = {}
        # The id does not depend on later lines, so importing a log that has grown updates its run.
        self.chat = Conversation(
            identity=["claude-code", *self._key, first.get("uuid") or first],
            agent="claude-code",
            session=_session_of(first),
            tags=present(
                branch=text(first.get("gitBranch")),
                cli_version=text(first.get("version")),
                subagent=text(first.get("agentId")),
            ),
        )
        self.record = Record(where, self.chat)

    def includes(self, line: dict[str, Any]) -> bool:
        """Return whether a line belongs here. A resumed session has a new id, but follows an earlier line."""
        if (parent := text(line.get("parentUuid"))) and parent in self._lines:
            self._key = _session_of(line), line.get("agentId")
        return self._key == (_session_of(line), line.get("agentId"))

    def add(self, line: dict[str, Any]) -> None:
        if (uuid := text(line.get("uuid"))) and uuid in self._lines:
            return
        self._lines.add(uuid)
        entry = LoggedMessage(line["message"], time_in(line.get("timestamp")), continues_turn=False)
        if line["type"] == "assistant":
            self._add_reply(entry, failed=bool(line.get("isApiErrorMessage")))
            return
        self.chat.add(entry)
        if not (self.chat.question or line.get("isMeta") or line.get("isCompactSummary")):
            words = read_message(entry.message).text
            self.chat.question = None if words.startswith(("<command-", "<local-command-")) else words

    def add_other(self, line: dict[str, Any]) -> None:
        self._lines.add(text(line.get("uuid")))
        if line.get("type") == "result" and line.get("subtype") != "success":
            self.chat.stop = _STOPS.get(text(line.get("subtype")), "error")

    def _add_reply(self, entry: LoggedMessage, failed: bool) -> None:
        """Add one block of a reply. Each has its own line, and only the last line's usage is complete."""
        message = entry.message
        self.chat.error = read_message(message).text if failed else None
        self.chat.stop = "error" if failed else "answered"
        if message.get("model") == "<synthetic>":  # written by Claude Code itself
            entry.fields = FREE_TURN | {"model": None}
        if failed:
            entry.fields |= {"status": "error", "error": Failure("APIError", self.chat.error or "")}
        if (earlier := self._replies.get(reply_id := text(message.get("id")) or "")) is None:
            self.chat.add(entry)
            if reply_id and not self.chat.is_too_large:
                self._replies[reply_id] = entry
        elif self.chat.has_room_for(message):
            blocks = _blocks(earlier.message)
            blocks += [block for block in _blocks(message) if block not in blocks[-_REPEATS:]]
            earlier.message = message | {"content": blocks}


def _blocks(message: dict[str, Any]) -> list[Any]:
    content = message.get("content")
    return content if type(content) is list else [{"type": "text", "text": content}]


def _has_message(line: dict[str, Any]) -> bool:
    return line.get("type") in ("user", "assistant") and as_dict(line.get("message")).keys() >= {
        "role",
        "content",
    }


def _session_of(line: dict[str, Any]) -> str | None:
    return text(line.get("sessionId") or line.get("session_id"))
