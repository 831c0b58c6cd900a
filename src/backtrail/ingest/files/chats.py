"""Reads chat messages in any provider's format: a list, an object that holds one, or one on each line."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from backtrail.ingest.conventions.attributes import present, text
from backtrail.ingest.files.conversations import Conversation, LoggedMessage, model_fields, time_in
from backtrail.ingest.files.records import Record
from backtrail.ingest.json_size import MAX_DECODED
from backtrail.ingest.payloads import scalars
from backtrail.ingest.span_data import Unreadable
from backtrail.llm.finish import read_finish_reason
from backtrail.llm.messages import as_text, is_history, parse_embedded_json, read_message, read_reply
from backtrail.llm.usage import amount, read_usage
from backtrail.trace.records import BRAKES, Stop
from backtrail.trace.values import as_dict, objects

MAX_TAGS = 64
MAX_TAG_CHARS = 1000
LEFT_OUT = "it looks like a conversation, and was left out. To import it, save it as a record of its own"

_MAX_DEPTH = 3  # of a record's own messages
_SEARCH_DEPTH = 8
_USUAL_KEYS = ("messages", "conversations", "conversation", "history", "traj", "contents", "prompt")
_REPLY_KEYS = ("response", "completion", "output", "outputs")
_SYSTEM_KEYS = ("system_prompt", "system_instruction", "systeminstruction", "instructions")
_SESSION_KEYS = ("session", "session_id", "sessionId", "conversation_id", "thread_id", "chat_id")
_TIME_KEYS = ("started_at", "start_time", "timestamp", "created_at")
_COST_KEYS = ("agent_cost", "total_cost", "total_cost_usd", "cost_usd", "cost")
_SPEAKER_KEYS = {"role", "speaker", "sender", "author", "from"}
_SPEECH_KEYS = {"content", "text", "message", "utterance", "value", "parts"}
_STOP_KEYS = ("stop", "stop_reason", "termination_reason", "exit_status", "status")
_STOPS: dict[str, Stop] = {
    **{brake: brake for brake in BRAKES},
    **dict.fromkeys(("error", "failed", "exit_error", "exit_api", "exit_format", "too_many_errors"), "error"),
    **dict.fromkeys(("agent_error", "user_error", "infrastructure_error", "unexpected_error"), "error"),
    **dict.fromkeys(("cancelled", "canceled", "aborted"), "cancelled"),
    **dict.fromkeys(("max_turns", "max_steps", "max_iterations"), "turns"),
    **dict.fromkeys(("exit_cost", "exit_context", "context_window_exceeded"), "budget"),
}


class MessageList(NamedTuple):
    """A list in a record that looks like a conversation, and the keys and indexes that lead to it."""

    path: tuple[str | int, ...]
    holder: dict[str, Any]
    messages: list[Any]


def is_message(record: Any) -> bool:
    return is_history([record])


def is_between_messages(record: dict[str, Any]) -> bool:
    """Return whether a line belongs to the messages around it. Early Codex logs have `record_type` lines."""
    return "role" in record or "record_type" in record


def read_lines(records: Iterable[Record]) -> Iterator[Record]:
    """Read one message from each record. They are one conversation, unless they name different sessions."""
    chats: dict[str | None, Record] = {}
    size = 0
    for where, message in records:
        fields = as_dict(message)
        if "record_type" in fields:
            continue
        session = _first_text(fields, _SESSION_KEYS) or next(reversed(chats), None)
        if session not in chats:
            if size > MAX_DECODED // 2:
                yield from chats.values()
                chats, size = {}, 0
            chats[session] = Record(where, Conversation(identity=[], session=session))
        chat = chats[session].value
        size -= chat.size
        chat.add(_entry(message))
        size += chat.size
        if not chat.is_too_large:
            chat.identity.append(message)
    yield from chats.values()


def read_list(messages: list[Any]) -> list[Conversation]:
    if len({_first_text(message, _SESSION_KEYS) for message in objects(messages)} - {None}) > 1:
        return [chat for _, chat in read_lines(Record("", message) for message in messages)]
    return [Conversation(identity=messages, entries=list(map(_entry, messages)))]


def find_conversations(
    value: Any, path: tuple[str | int, ...] = (), holder: Any = None
) -> Iterator[MessageList]:
    """Yield every list in the value that looks like a conversation, whether or not it can be read."""
    value = parse_embedded_json(value)
    if type(value) is list and _looks_like_conversation(value):
        yield MessageList(path, as_dict(holder), value)
    elif type(value) in (list, dict) and len(path) < _SEARCH_DEPTH:
        for key, inner in value.items() if type(value) is dict else enumerate(value):
            if type(inner) in (list, dict, str) and not (key == "content" and "role" in value):
                yield from find_conversations(inner, (*path, key), value)


def matches_record(record: dict[str, Any]) -> bool:
    """Return whether an object holds one conversation of its own, rather than several records."""
    return _own_conversation(record) is not None


def read_record(record: dict[str, Any]) -> list[Conversation | Record]:
    """Return the object's conversation, and an error for anything else in it that looks like one."""
    own = _own_conversation(record)
    assert own is not None
    found, others = own
    reply_key = _reply_key(record) if found.path[0] != _reply_key(record) else None
    fields = {name: value for name, value in (found.holder | record).items() if name != found.path[-1]}
    reply = fields.pop(reply_key or "", None)
    chat = conversation_of(found.messages, fields, identity=record)
    chat.tags = scalars(_tags(record, found.path[0]), MAX_TAGS, MAX_TAG_CHARS)
    stored = {*chat.tags, found.path[0]}
    chat.other_fields = {name: value for name, value in fields.items() if value and name not in stored}
    if reply_key and not _add_reply(chat, found.messages, reply, reply_key):
        others += find_conversations(reply, (reply_key,))
    others = _not_contained(others, [entry.message for entry in chat.entries])
    return [chat, *(Record(field_name(other.path[0]), Unreadable(LEFT_OUT)) for other in others[:1])]


def conversation_of(messages: list[Any], fields: dict[str, Any], identity: Any) -> Conversation:
    """Return a conversation with what the fields around its messages say about the run."""
    stated = {name.lower(): value for name, value in fields.items()}
    outcome = as_dict(stated.get("info"))  # SWE-agent keeps a run's outcome and totals there
    error = text(stated.get("error")) or text(as_dict(stated.get("error")).get("message"))
    usage = read_usage(stated) or read_usage(fields) or read_usage(outcome.get("model_stats"))
    costs = (cost for name in _COST_KEYS if (cost := amount(stated.get(name))) is not None)
    return Conversation(
        identity=identity,
        entries=list(map(_entry, [*_opening(stated, messages), *messages])),
        request=present(tools=parse_embedded_json(stated.get("tools") or stated.get("toolconfig"))),
        agent=text(stated.get("agent")),
        user=text(stated.get("user") or stated.get("user_id")),
        session=_first_text(stated | fields, _SESSION_KEYS),
        model=_first_text(stated, ("model", "modelid", "model_id", "model_name")),
        started_at=next(filter(None, (time_in(stated.get(name)) for name in _TIME_KEYS)), None),
        stop=_stop(outcome | stated) or ("error" if error else "answered"),
        error=error,
        usage=present(cost=next(costs, None)) | usage if usage else {},
    )


def field_name(key: str | int) -> str:
    """Name a field in a message. A key that is more than a word may be personal data, so it is not shown."""
    return f"field {key}" if str(key).isidentifier() and str(key).isascii() else "a field"


def _entry(message: Any) -> LoggedMessage:
    fields = as_dict(message)
    return LoggedMessage(message, time_in(fields.get("timestamp") or fields.get("created_at")))


def _first_text(fields: dict[str, Any], names: Iterable[str]) -> str | None:
    return next(filter(None, (text(fields.get(name)) for name in names)), None)


def _tags(record: dict[str, Any], messages_key: str | int) -> dict[str, Any]:
    return {
        name: value for name, value in record.items() if name != messages_key and name.lower() != "system"
    }


def _looks_like_conversation(items: list[Any]) -> bool:
    if is_history(items):  # a list of nothing but calls is a message's own, or the calls that a test expects
        return not all(str(as_dict(item).get("type")).endswith(("call", "tool_use")) for item in items)
    spoken = sum(bool(item.keys() & _SPEAKER_KEYS and item.keys() & _SPEECH_KEYS) for item in objects(items))
    return spoken > 1 and 2 * spoken > len(items)


def _reply_key(record: dict[str, Any]) -> str | None:
    return next((key for key in _REPLY_KEYS if record.get(key)), None)


def _own_conversation(record: dict[str, Any]) -> tuple[MessageList, list[MessageList]] | None:
    """Return the record's own messages, and the other lists that look like conversations.

    Messages under one of the usual keys are its own. Under any other key they must have no rival.
    """
    reply_key = _reply_key(record)
    found = list(find_conversations({key: value for key, value in record.items() if key != reply_key}))
    if not any(map(_is_direct, found)):
        found += find_conversations({reply_key: record.get(reply_key or "")})
    direct = list(filter(_is_direct, found))
    usual = [each for each in direct if len(each.path) == 1 and str(each.path[0]).lower() in _USUAL_KEYS]
    if not usual and len(direct) != 1:
        return None
    own = max(usual or direct, key=lambda each: len(each.messages))
    others = [each for each in found if each is not own]
    if not usual and any(is_history(other.messages) for other in _not_contained(others, own.messages)):
        return None
    return own, others


def _is_direct(found: MessageList) -> bool:
    by_keys = all(type(key) is str for key in found.path)
    return by_keys and len(found.path) <= _MAX_DEPTH and is_history(found.messages)


def _not_contained(others: list[MessageList], messages: list[Any]) -> list[MessageList]:
    """Return the lists that hold anything which the messages do not. Logs often repeat parts of a chat."""
    known = set(map(_gist, messages)) if others else set()
    return [
        other
        for other in others
        if not (is_history(other.messages) and known.issuperset(map(_gist, other.messages)))
    ]


def _gist(item: Any) -> tuple[str, ...]:
    """Return what a message says, in a form that is the same in every format."""
    message = read_message(item)
    results = (as_text(result.content) for result in message.results)
    return (message.role, message.text, *(call.name for call in message.calls), *results)


def _opening(stated: dict[str, Any], messages: list[Any]) -> list[Any]:
    """Return the system prompt and the question as messages, if the record has them beside its list."""
    system = stated.get("system")
    if not system and read_message(messages[0]).role != "system":
        system = next(filter(None, map(stated.get, _SYSTEM_KEYS)), None)
    opening = [{"role": "system", "content": as_dict(system).get("parts", system)}] if system else []
    if not any(read_message(message).role == "user" for message in messages):
        question = _first_text(as_dict(stated.get("request")) | stated, ("input", "prompt", "question"))
        opening += [{"role": "user", "content": question}] if question else []
    return opening


def _add_reply(chat: Conversation, request: list[Any], reply: Any, key: str) -> bool:
    """Add the response that a log keeps beside its request. Return whether it is one."""
    fields = model_fields(reply)
    items = _reply_items(parse_embedded_json(reply), key)
    if len(items) >= len(request) and all(_gist(a) == _gist(b) for a, b in zip(request, items, strict=False)):
        items = items[len(request) :]  # it repeats the request, as a graph's final state does
    elif not items or read_message(request[-1]).role == "assistant":
        if not (items and _gist(items[-1]) == _gist(request[-1])):
            return False
        items = []  # the messages already end with it
    chat.entries += map(_entry, items)
    if any(read_message(item).role != "assistant" for item in items):  # a whole rollout, with its totals
        chat.model = fields.pop("model", chat.model)
        chat.usage = chat.usage or fields
    else:
        chat.entries[-1].fields = fields | present(finish_reason=read_finish_reason(reply))
    chat.started_at = chat.started_at or time_in(
        as_dict(reply).get("created_at") or as_dict(reply).get("created")
    )
    return True


def _reply_items(reply: Any, key: str) -> list[Any]:
    """Return the messages of a response. Under a key other than `response`, other data is not a reply."""
    for items in (reply, as_dict(reply).get("output"), as_dict(reply).get("messages"), [reply]):
        if type(items) is list and is_history(items):
            return items
    message = read_reply(reply)
    is_data = type(reply) is not str and message.text == as_text(reply)
    if is_data and (key != "response" or type(reply) is not dict or any(find_conversations(reply))):
        return []
    calls = [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in message.calls]
    return [{"role": "assistant", "content": message.text, **present(tool_calls=calls)}]


def _stop(stated: dict[str, Any]) -> Stop | None:
    words = (text(stated.get(name)) for name in _STOP_KEYS)
    return next((_STOPS[word] for word in map(str.lower, filter(None, words)) if word in _STOPS), None)
