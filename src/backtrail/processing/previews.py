"""Makes the previews of masked values: what a trace keeps of each."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from backtrail.llm.documents import RetrievedDocument, read_documents
from backtrail.llm.messages import Message, as_text, is_history, parse_embedded_json, read_message, read_reply
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.normalized_text import NormalizedText, quoted
from backtrail.processing.parsed_histories import ParsedHistory
from backtrail.processing.parsed_values import ParsedValue
from backtrail.trace.records import MESSAGE_CHARS, PREVIEW_CHARS, Document, NewMessage, Value
from backtrail.trace.shortening import CUT, fitted, shortened, shorter_preview
from backtrail.trace.values import decode, encode

NAME_CHARS = 200
MAX_NEW_MESSAGES = 200
_FIRST_SENTENCE = re.compile(r".*?(?:[.!?](?=\s)|[。！？\n]|$)", re.DOTALL)
_ID_DIGITS = 8
TextHash = Callable[[str], str]


def preview_of(masked: bytes, room: int) -> tuple[str, bool]:
    """Return a string's text or another value's JSON in at most `room` characters, and whether it was cut."""
    is_text = masked.startswith(b'"')
    text: str = decode(masked) if is_text else masked.decode()
    if len(text) <= room:
        return text, False
    value = parse_embedded_json(text)
    if value is text:
        return shortened(text, room), True
    if is_text and len(compact := encode(value).decode()) <= room:
        return compact, False
    return encode(fitted(value, room)).decode(), True


def without_history(masked: bytes) -> bytes:
    """Replace a list of messages by its newest text. Each step of an agent passes the whole list on."""
    if not (masked[:1] in b"[{" and (b'"role"' in masked or b'"content"' in masked)):
        return masked
    value = decode(masked)
    if is_history(value):
        return encode(_newest_in(value))
    if type(value) is dict and any(map(is_history, value.values())):
        return encode({key: _newest_in(part) if is_history(part) else part for key, part in value.items()})
    return masked


def _newest_in(history: list[Any]) -> str:
    messages: list[Message] = []
    for message in map(read_message, reversed(history)):
        if messages and "assistant" in (message.role, messages[0].role):
            break
        messages.insert(0, message)
    spoken = [message for message in messages if message.role != "system"] or messages
    texts = ((*(as_text(result.content) for result in each.results), each.text) for each in spoken)
    return "\n".join(text for some in texts for text in some if text)


def question_in(value: Any) -> str | None:
    """Return the user's last message, or None if the value is not a history."""
    if not (history := _history_in(value)):
        return None
    return next((each.text for each in map(read_message, reversed(history)) if each.role == "user"), "")


def answer_in(value: Any) -> str | None:
    """Return the last message's text, or None if the value is neither a history nor a message."""
    history = _history_in(value) or _history_in([value])
    return read_reply(history[-1]).text if history else None


def _history_in(value: Any) -> list[Any] | None:
    messages = value.get("messages") if type(value) is dict and len(value) <= 2 else value
    return messages if is_history(messages) else None


def texts_of(value: Value) -> list[NewMessage | Document]:
    """Return what holds a value's text besides its preview."""
    return [*(value.messages or ()), *(value.documents or ())]


def shorten(value: Value, room: int) -> None:
    """Cut a value's masked texts further, and mark each that loses anything."""
    if len(value.preview) > room:
        value.preview, value.cut = shorter_preview(value, room), True
    for part in texts_of(value):
        if len(part.text) > room:
            part.text, part.cut = shortened(part.text, room), True


def first_sentence(text: str) -> tuple[str, bool]:
    text = text.strip()
    found = _FIRST_SENTENCE.match(text[:PREVIEW_CHARS])
    sentence = found[0].strip() if found else ""
    if len(sentence) > NAME_CHARS:
        return shortened(sentence, NAME_CHARS), True
    return (text, False) if sentence == text else (f"{sentence} {CUT}", True)


def new_messages(
    history: ParsedHistory,
    sent_before: Collection[bytes],
    masked_text: Callable[[ParsedValue], str],
    text_hash: TextHash,
) -> list[NewMessage] | None:
    """Return what was said since the model's last turn. `sent_before` has the run's earlier histories."""
    parts, found = history.chat.messages, []
    for position in _new_positions(history, sent_before):
        message = parts[position].message
        if message.role == "system" or (message.role != "user" and not message.text):
            continue
        # The id leaves the system prompt out, since two agents may be sent one message with different ones.
        first = next(index for index, part in enumerate(parts) if part.message.role != "system")
        before = parts[position - 1].hash.hex() if position > first else ""
        text = masked_text(parts[position])
        cut = len(text) > MESSAGE_CHARS or not text
        found.append(
            NewMessage(
                "agent" if message.role == "assistant" else "user",
                shortened(text, MESSAGE_CHARS),
                cut,
                position,
                text_hash(f"{position - first} {before} {message.text}")[:_ID_DIGITS],
                text_hash(message.text) if cut else None,
            )
        )
    return found or None


def _new_positions(history: ParsedHistory, sent_before: Collection[bytes]) -> range:
    """Return where the new messages are: after the model's reply to the last history that it was sent."""
    parts, end = history.chat.messages, history.count
    while end and parts[end - 1].message.role == "assistant":  # the start of a reply that is to be continued
        end -= 1
    counts = range(end, max(end - MAX_NEW_MESSAGES, 0), -1)
    start = (
        next((count for count in counts if history.chat.prefixes[count - 1] in sent_before), 0)
        if sent_before
        else 0
    )
    start = start or next((count for count in counts if parts[count - 1].message.role == "assistant"), 0)
    while start < end and parts[start].message.role == "assistant":
        start += 1
    return range(start, end)


def document_previews(raw: Sequence[RetrievedDocument], masked: bytes, text_hash: TextHash) -> list[Document]:
    return [
        Document(
            shown.id and shortened(shown.id, NAME_CHARS),
            shown.source and shortened(shown.source, NAME_CHARS),
            shown.score,
            shortened(shown.text, PREVIEW_CHARS),
            len(shown.text) > PREVIEW_CHARS,
            len(whole.text.encode()),
            text_hash(whole.text) if whole.text else None,
        )
        for whole, shown in zip(raw, read_documents(decode(masked), expected=True), strict=False)
    ]


def without_unfinished_value(known: KnownValues, text: str, quote: str | None = None) -> str:
    """Shorten a cut text further if it may end in the start of a known value."""
    # Inside JSON, only the string that was cut may lose anything.
    opened = quote and re.match(rf"(?s).*(?<!\\){re.escape(quote)}", text)
    kept = opened[0] if opened else ""
    view = NormalizedText(quoted(text.removeprefix(kept)))
    if (start := known.unfinished(view)) is None:
        return text
    shorter = view.raw[1 : view.in_raw(start)].rstrip("\\")  # it may start inside an escape
    return kept + str(decode(f'"{shorter}"'))
