"""Reads a run's tree as a conversation: the messages of the user and the agent, and the tools between."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from backtrail.integrations.stream_events import ServerSentEvents
from backtrail.integrations.streamed_answers import StreamedAnswer
from backtrail.render.outline import shown_reply
from backtrail.trace.format1_previews import words_of
from backtrail.trace.paths import leaves
from backtrail.trace.records import NewMessage, Span, Value
from backtrail.trace.shortening import CUT

Role = Literal["user", "agent", "tool"]
_EMPTY = ("", "{}", "null")
_START_CHARS = 200  # enough of a question to recognise it in a prompt


class ConversationLine(Struct):
    run: str
    span: str
    role: Role
    text: str  # of a tool, its reply
    cut: bool  # the text, or a tool's arguments, are not all here
    part: str = "output"  # the part of the span that holds the whole text
    tool: str | None = None
    arguments: Any = None


def conversation_of(
    tree: Sequence[Span], earlier: Collection[str] = (), *, is_inner: bool = False, tools: bool = True
) -> list[ConversationLine]:
    """Return a run's lines. `earlier` is what the user said in the session's earlier runs.

    `is_inner` marks a run that another one started. No user takes part in it, so only its tools count.
    """
    if not tree:
        return []
    root = tree[0]
    lines = list(_spoken(tree, earlier, tools))
    if is_inner:
        return [line for line in lines if line.role == "tool"]
    # A transcript's root only repeats its first and last messages.
    if root.instrumentation != "transcript":
        lines = _with_result(root, _with_question(tree, lines))
    return lines


def last_said(tree: Sequence[Span]) -> ConversationLine | None:
    """Return the run's last message, unless it is the one that started the run."""
    spoken = [line for line in conversation_of(tree, tools=False) if line.role != "tool"]
    return spoken[-1] if spoken and (len(spoken) > 1 or spoken[0].role == "agent") else None


def _spoken(tree: Sequence[Span], earlier: Collection[str], tools: bool) -> Iterator[ConversationLine]:
    within_tools: set[str | None] = set()  # there, a model talks to the agent's code and not to the user
    shown: set[str] = set()  # the ids of messages, and the agent's words
    for span in tree:
        is_call = span.kind == "tool" or span.purpose is not None
        if is_call or span.parent in within_tools:
            within_tools.add(span.id)
        if is_call and tools:
            yield _tool_line(span)
        elif span.is_message and span.input and span.name != "system":
            yield _words(span, "user" if span.name == "user" else "tool", span.input, "input", None)
        elif span.kind == "model" and span.id not in within_tools:
            yield from _new_messages(span, shown, () if shown else earlier)
            words = words_of(span)
            if span.output and (words or (span.output.cut and not span.asks)):
                shown.add(words)
                yield ConversationLine(span.run, span.id, "agent", words, bool(span.output.cut), "text")


def _new_messages(turn: Span, shown: set[str], earlier: Collection[str]) -> Iterator[ConversationLine]:
    messages: list[NewMessage] = (turn.input and turn.input.messages) or []
    for message in messages:
        # A message that an earlier run left unanswered comes again, before the new one.
        is_resent = message is not messages[-1] and message.text in earlier
        if not (is_resent or message.id in shown or (message.role == "agent" and message.text in shown)):
            part = "input" if message.position < 0 else f"message.{message.position}"
            yield ConversationLine(turn.run, turn.id, message.role, message.text, message.cut, part)
        shown.add(message.id)


def _tool_line(span: Span) -> ConversationLine:
    given, reply = span.input, shown_reply(span)
    problem = (
        span.rejection.reason if span.rejection else span.error and f"{span.error.type}: {span.error.message}"
    )
    text = reply.text if reply else problem or ""
    cut = any(value and value.cut for value in (given, reply)) or (not reply and text.endswith(CUT))
    arguments = given and (given.text if given.data is None else given.data)
    return ConversationLine(span.run, span.id, "tool", text, cut, "output", span.name, arguments)


def _texts_in(value: Value) -> list[str]:
    """Return the strings in a value, the longest first."""
    data = value.data
    texts = [value.text] if data is None else [part for _, part in leaves(data) if type(part) is str]
    return sorted(filter(None, map(str.strip, texts)), key=len, reverse=True)


def _with_question(tree: Sequence[Span], lines: list[ConversationLine]) -> list[ConversationLine]:
    """Start with the run's input, unless a model was sent it as it is. A prompt that wraps it gives way."""
    root = tree[0]
    if root.input is None or (root.input.preview in _EMPTY and not root.input.cut):
        return lines
    heard = [line for line in lines if line.role == "user"]
    texts = _texts_in(root.input)
    question = next((text for text in texts if _is_sentence(text) or len(texts) == 1), None)
    opening = _words(root, "user", root.input, "input", question)
    if not heard:
        return [opening, *lines]
    sent = next(span.input.messages for span in tree if span.input and span.input.messages)
    together = "".join(message.text for message in sent)
    if any(_is_same(text, words) for text in texts for words in (together, *(line.text for line in heard))):
        # The user spoke before any retrieval, though the model heard it later.
        return (
            [heard[0], *(line for line in lines if line is not heard[0])]
            if lines[0].role == "tool"
            else lines
        )
    if not question:
        return lines
    # Documents may fill a prompt's whole preview, so that the question is past the cut.
    retrieved = lines[0].role == "tool" and any(span.output and span.output.documents for span in tree)
    prompts = [
        line
        for line in heard
        if line.part == heard[0].part and (_wraps(line.text, question) or (retrieved and line.cut))
    ]
    if not (prompts or _is_sentence(question)):  # an id, perhaps
        return lines
    return [opening, *(line for line in lines if line not in prompts)]


def _wraps(prompt: str, question: str) -> bool:
    """Return whether a prompt quotes the question. One word counts only on a line or after a label."""
    if _is_sentence(question):
        return question.removesuffix(CUT)[:_START_CHARS] in prompt
    return bool(re.search(rf'(?:^|[:>])[ "]*{re.escape(question)}[ "]*(?:$|<)', prompt, re.MULTILINE))


def _is_sentence(text: str) -> bool:
    return " " in text or not text.isascii()


def _with_result(root: Span, lines: list[ConversationLine]) -> list[ConversationLine]:
    """End with the run's output, unless the model had said just that."""
    if root.output is None or root.output.preview in _EMPTY:
        return lines
    data = root.output.data
    chunks = data if type(data) is list and all(type(chunk) is str for chunk in data) else []
    # Tokens carry the spaces between words. A list of ids or sentences has none, and is shown as a list.
    is_stream = any(chunk != chunk.strip() or not chunk for chunk in chunks)
    joined = "".join(chunks)
    streamed = _without_events(joined if is_stream else root.output.text)
    texts = [root.output.text, streamed, *([joined] if chunks else _texts_in(root.output))]
    said = [line.text for line in lines if line.role == "agent"]
    if any(_is_same(text, words) for text in texts for words in (*said, "".join(said)) if words):
        return lines
    part = "text" if root.output.history else "output"
    if root.output.text.endswith(CUT) and root.output.cut and not streamed.endswith(CUT):
        streamed += CUT
    return [*lines, _words(root, "agent", root.output, part, streamed)]


def _without_events(text: str) -> str:
    """Return what a stream of server-sent events says, or any other text as it is."""
    events = f"{text}\n\n"
    if not (text.endswith(("\n\n", "\r\n\r\n", CUT)) and ServerSentEvents().takes(events)):
        return text
    if text.endswith(CUT) and "\n\n" in text:  # the cut event is not the first, which holds the text
        events = text[: text.rindex("\n\n")] + "\n\n"
    stream = StreamedAnswer()
    stream.add(events)
    return answer if type(answer := stream.answer(())) is str else text


def _is_same(one: str, other: str) -> bool:
    """Compare two texts without their spacing, as far as neither was cut."""
    one, other = sorted(("".join(text.split()) for text in (one, other)), key=len)
    return one == other or (len(one) > 1 and one.endswith(CUT) and other.startswith(one.removesuffix(CUT)))


def _words(span: Span, role: Role, value: Value, part: str, text: str | None) -> ConversationLine:
    text = text or value.text
    cut = bool(value.cut) and (not text or CUT in text)
    return ConversationLine(span.run, span.id, role, text, cut, part)
