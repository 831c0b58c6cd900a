"""Reads Gemini CLI's saved sessions, and what it prints with `--output-format stream-json`."""

from collections.abc import Iterable, Iterator
from typing import Any

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.files.conversations import Conversation, LoggedMessage, time_in
from backtrail.ingest.files.records import Record
from backtrail.llm.messages import read_message
from backtrail.llm.usage import count, read_usage
from backtrail.trace.records import Stop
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
_ADDED_CONTEXT = ("<session_context>", "<hook_context>")  # written by the CLI, in the user's role
_EVENTS = ("message", "tool_use", "tool_result", "error", "result")
_STOPS: dict[str | None, Stop] = {"FatalTurnLimitedError": "turns", "FatalCancellationError": "cancelled"}


def is_session(record: dict[str, Any]) -> bool:
    return "sessionId" in record and "projectHash" in record


def continues_session(line: dict[str, Any]) -> bool:
    """Return whether a line is one of the messages and changes that follow a session's first line."""
    return line.keys() >= {"id", "type", "timestamp"} or "$set" in line or "$rewindTo" in line


def read_sessions(records: Iterable[Record]) -> Iterator[Record]:
    session = Record("", Conversation(identity=None))
    messages: dict[str | None, dict[str, Any]] = {}
    for where, line in records:
        if is_session(line) and line["sessionId"] != session.value.session:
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
            chat.entries.append(LoggedMessage({"role": "user", "parts": parts}, time))
            words = read_message(chat.entries[-1].message).text
            if not (chat.question or words.lstrip().startswith(_ADDED_CONTEXT)):
                chat.question = words
        elif message.get("type") == "gemini":
            chat.entries += _turn(message, parts, answered)
            chat.stop, chat.error = "answered", None
        elif message.get("type") == "error":
            chat.stop, chat.error = "error", read_message({"role": "user", "parts": parts}).text
    return session


def _turn(message: dict[str, Any], parts: list[Any], answered: set[str | None]) -> Iterator[LoggedMessage]:
    """Yield the model's message, and then the results that it holds for its calls."""
    time, calls = time_in(message.get("timestamp")), objects(message.get("toolCalls"))
    if not any("functionCall" in part for part in objects(parts)):
        parts += [{"functionCall": {key: call.get(key) for key in ("id", "name", "args")}} for call in calls]
    usage = {_TOKENS.get(name, name): tokens for name, tokens in as_dict(message.get("tokens")).items()}
    yield LoggedMessage(
        {"role": "model", "parts": parts}, time, read_usage(usage) | present(model=text(message.get("model")))
    )
    if results := [
        part for call in calls if text(call.get("id")) not in answered for part in _parts(call.get("result"))
    ]:
        yield LoggedMessage({"role": "user", "parts": results}, time)


def _parts(content: Any) -> list[Any]:
    """Return Gemini's parts for content that may be a string, a part or a list of either."""
    parts = content if type(content) is list else [content]
    return [{"text": part} if type(part) is str else part for part in parts if part]


def is_stream(event: dict[str, Any]) -> bool:
    return event.get("type") == "init" and event.keys() >= {"timestamp", "session_id", "model"}


def continues_stream(event: dict[str, Any]) -> bool:
    return event.get("type") in _EVENTS and "timestamp" in event


def read_streams(records: Iterable[Record]) -> Iterator[Record]:
    """Yield a run for each time that the CLI was started."""
    record: Record | None = None
    for where, event in records:
        if record and not is_stream(event):
            _add_event(record.value, event)
            continue
        yield from [record] if record else []
        session, model = text(event.get("session_id")), text(event.get("model"))
        identity = ["gemini-cli", event]
        record = Record(
            where, Conversation(identity=identity, agent="gemini-cli", session=session, model=model)
        )
    yield from [record] if record else []


def _add_event(chat: Conversation, event: dict[str, Any]) -> None:
    kind, error = event["type"], as_dict(event.get("error"))
    if kind == "message":
        _add_part(
            chat, event, "user" if event.get("role") == "user" else "model", {"text": event.get("content")}
        )
    elif kind == "tool_use":
        call = {"id": event.get("tool_id"), "name": event.get("tool_name"), "args": event.get("parameters")}
        _add_part(chat, event, "model", {"functionCall": call})
    elif kind == "tool_result":
        response = present(output=event.get("output"), error=error.get("message"))
        _add_part(
            chat, event, "user", {"functionResponse": {"id": event.get("tool_id"), "response": response}}
        )
    elif kind == "result":
        _add_totals(chat, as_dict(event.get("stats")))
        if event.get("status") == "error":
            chat.stop = _STOPS.get(text(error.get("type")), "error")
            chat.error = text(error.get("message"))


def _add_part(chat: Conversation, event: dict[str, Any], role: str, part: dict[str, Any]) -> None:
    """Add a part to the last message, if it has this role. A reply's text comes in pieces."""
    if not chat.has_room_for(part):
        return
    if not chat.entries or chat.entries[-1].message["role"] != role:
        chat.entries.append(LoggedMessage({"role": role, "parts": []}, time_in(event.get("timestamp"))))
    parts = chat.entries[-1].message["parts"]
    if parts and type(part.get("text")) is str and type(parts[-1].get("text")) is str:
        earlier = parts[-1].pop("text")  # with no other reference to it, Python extends it in place
        earlier += part["text"]
        parts[-1]["text"] = earlier
    else:
        parts.append(part)


def _add_totals(chat: Conversation, stats: dict[str, Any]) -> None:
    """Set the run's tokens. The CLI leaves thinking out of its output count, but not out of its total."""
    tokens_in, total = count(stats.get("input_tokens")), count(stats.get("total_tokens"))
    if tokens_in and total:
        counts = {"input_tokens": tokens_in, "output_tokens": total - tokens_in}
        chat.usage = read_usage(counts | {"cached_tokens": stats.get("cached")})
    if models := as_dict(stats.get("models")):  # the totals of several cannot be priced
        chat.model = next(iter(models)) if len(models) == 1 else None
