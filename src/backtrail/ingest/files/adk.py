"""Reads the sessions of Google's Agent Development Kit (ADK)."""

from collections.abc import Iterable, Iterator
from typing import Any

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.files.conversations import Conversation, LoggedMessage, model_fields, time_in
from backtrail.ingest.files.records import Record
from backtrail.llm.finish import read_finish_reason
from backtrail.llm.messages import read_message
from backtrail.trace.values import as_dict, objects


def is_event(record: dict[str, Any]) -> bool:
    return "author" in record and _either(record, "invocation_id", "invocationId") is not None


def is_session(record: dict[str, Any]) -> bool:
    return any(map(is_event, objects(record.get("events"))[:1]))


def read_session(session: dict[str, Any]) -> Conversation:
    events = objects(session["events"])
    # The id does not depend on later events, so importing a session that has grown updates its run.
    chat = Conversation(
        identity=["adk", session.get("id"), events[0]],
        agent=text(_either(session, "app_name", "appName")),
        user=text(_either(session, "user_id", "userId")),
        session=text(session.get("id")),
    )
    for event in events:
        _add_event(chat, event)
    return chat


def read_events(records: Iterable[Record]) -> Iterator[Record]:
    """Read events without a session around them, as ADK's `/run` returns them."""
    record: Record | None = None
    for where, event in records:
        record = record or Record(where, Conversation(identity=["adk", None, event]))
        _add_event(record.value, event)
    yield from [record] if record else []


def _add_event(chat: Conversation, event: dict[str, Any]) -> None:
    content = as_dict(event.get("content"))
    if error := text(
        _either(event, "error_message", "errorMessage") or _either(event, "error_code", "errorCode")
    ):
        chat.stop, chat.error = "error", error
    if not content.get("parts") or event.get("partial"):  # a change of state, or a piece of a stream
        return
    from_user = event.get("author") == "user" or read_message(content).results
    message = content | {"role": "user" if from_user else content.get("role") or "model"}
    if not from_user:
        chat.agent = chat.agent or text(event.get("author"))
        chat.stop, chat.error = ("error", error) if error else ("answered", None)
    fields = model_fields(event) | present(finish_reason=read_finish_reason(event))
    chat.add(LoggedMessage(message, time_in(event.get("timestamp")), fields))


def _either(fields: dict[str, Any], snake_case: str, camel_case: str) -> Any:
    return fields.get(snake_case, fields.get(camel_case))
