"""Reads the sessions of Google's Agent Development Kit (ADK) and of Gemini CLI."""

from collections.abc import Iterable, Iterator
from typing import Any

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.files.conversations import Conversation, Entry, model_fields, time_in
from backtrail.ingest.files.records import Record
from backtrail.llm.finish import read_finish_reason
from backtrail.llm.messages import read_message
from backtrail.llm.usage import read_usage
from backtrail.trace.values import as_dict, objects

# Gemini CLI's names for the counts of the Gemini API.
_TOKENS = {
    "input": "promptTokenCount",
    "output": "candidatesTokenCount",
    "cached": "cachedContentTokenCount",
    "thoughts": "thoughtsTokenCount",
    "tool": "toolUsePromptTokenCount",
    "total": "totalTokenCount",
}


def is_adk_event(record: dict[str, Any]) -> bool:
    return "author" in record and _either(record, "invocation_id", "invocationId") is not None


def is_adk_session(record: dict[str, Any]) -> bool:
    return any(map(is_adk_event, objects(record.get("events"))[:1]))


def read_adk_session(session: dict[str, Any]) -> Conversation:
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


def read_adk_events(records: Iterable[Record]) -> Iterator[Record]:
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
    chat.add(Entry(message, time_in(event.get("timestamp")), fields))


def _either(fields: dict[str, Any], snake_case: str, camel_case: str) -> Any:
    return fields.get(snake_case, fields.get(camel_case))


def is_cli_session(record: dict[str, Any]) -> bool:
    return "sessionId" in record and "projectHash" in record


def continues_cli_session(line: dict[str, Any]) -> bool:
    """In the JSON Lines form, messages and changes follow the session's first line."""
    return line.keys() >= {"id", "type", "timestamp"} or "$set" in line or "$rewindTo" in line


def read_cli_sessions(records: Iterable[Record]) -> Iterator[Record]:
    session = Record("", Conversation(identity=None))
    messages: dict[str | None, dict[str, Any]] = {}
    for where, line in records:
        if is_cli_session(line) and line["sessionId"] != session.value.session:
            yield from [_with_messages(session, messages)] if session.where else []
            identity = ["gemini-cli", line["sessionId"], line.get("startTime")]
            chat = Conversation(identity=identity, agent="gemini-cli", session=text(line["sessionId"]))
            session, messages = Record(where, chat), {}
        # A message is written again when it gains its tokens or its tool results.
        for message in objects(
            (as_dict(line.get("$set")) or line).get("messages", [line] * ("type" in line))
        ):
            key = text(message.get("id")) or str(len(messages))
            if key in messages or session.value.has_room_for(message):
                messages[key] = message
    yield _with_messages(session, messages)


def _with_messages(session: Record, messages: dict[str | None, dict[str, Any]]) -> Record:
    chat: Conversation = session.value
    answered = {
        result.id
        for message in messages.values()
        for result in read_message({"role": "user", "parts": _parts(message.get("content"))}).results
    }
    for message in messages.values():
        time, parts = time_in(message.get("timestamp")), _parts(message.get("content"))
        if message.get("type") == "user":
            chat.entries.append(Entry({"role": "user", "parts": parts}, time))
        elif message.get("type") == "gemini":
            chat.entries += _cli_turn(message, parts, answered)
            chat.stop, chat.error = "answered", None
        elif message.get("type") == "error":
            chat.stop, chat.error = "error", read_message({"role": "user", "parts": parts}).text
    return session


def _cli_turn(message: dict[str, Any], parts: list[Any], answered: set[str | None]) -> Iterator[Entry]:
    """Yield the model's message, and then the results that it holds for its calls."""
    time, calls = time_in(message.get("timestamp")), objects(message.get("toolCalls"))
    if not any("functionCall" in part for part in objects(parts)):
        parts += [{"functionCall": {key: call.get(key) for key in ("id", "name", "args")}} for call in calls]
    usage = {_TOKENS.get(name, name): tokens for name, tokens in as_dict(message.get("tokens")).items()}
    yield Entry(
        {"role": "model", "parts": parts}, time, read_usage(usage) | present(model=text(message.get("model")))
    )
    if results := [
        part for call in calls if text(call.get("id")) not in answered for part in _parts(call.get("result"))
    ]:
        yield Entry({"role": "user", "parts": results}, time)


def _parts(content: Any) -> list[Any]:
    """Return Gemini's parts for content that may be a string, a part or a list of either."""
    parts = content if type(content) is list else [content]
    return [{"text": part} if type(part) is str else part for part in parts if part]
