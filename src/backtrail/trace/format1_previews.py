"""Reads the previews of format 1, which cut text and JSON at 500 characters without saying so.

It also stored a model call's words and tool calls as one text, and its new messages as another.
"""

from msgspec import structs

from backtrail.trace.records import PREVIEW_CHARS, NewMessage, Span, Value
from backtrail.trace.shortening import CUT
from backtrail.trace.values import encode

_MESSAGE_FIELDS = ("messages", "input", "contents", "prompt", "history")


def upgrade_previews(span: Span) -> None:
    """Add to a span in format 1 what its values lack. Pass a copy, since the span is changed."""
    if not any(value and value.cut is None for value in (span.input, span.output)):
        return
    span.request = _marked(span.request)
    span.input = _model_input(span) if span.kind == "model" else _marked(span.input)
    span.output = _marked(span.output, span.kind == "model")
    if span.asks and span.output:  # only the first sentence was stored, and nothing says if there were more
        span.output = structs.replace(span.output, cut=bool(words_of(span)))
    span.asks = span.asks and [structs.replace(ask, input=_marked(ask.input)) for ask in span.asks]
    span.replies = span.replies and [
        structs.replace(reply, output=_marked(reply.output)) for reply in span.replies
    ]


def words_of(turn: Span) -> str:
    """Return what a model said, without the tool calls that format 1 lists after it."""
    if not (turn.output and turn.asks):
        return turn.output.text if turn.output else ""
    words, calls, _ = turn.output.preview.partition(f"→ {turn.asks[0].name}(")
    return f"{words.strip().removesuffix(CUT)} {CUT}" if calls and words else words


def _marked(value: Value | None, is_extract: bool = False) -> Value | None:
    """`is_extract` says that the preview is a part of the value, so that the value's size tells nothing."""
    if value is None or value.cut is not None:
        return value
    preview = value.preview
    if value.data is not None:  # arguments were shortened field by field
        return structs.replace(value, cut=value.size > PREVIEW_CHARS and f'{CUT}"' in preview)
    if len(preview) >= PREVIEW_CHARS and value.size != len(encode(preview)):
        return structs.replace(value, cut=True)
    is_blank = not preview and (bool(value.not_kept) or (not is_extract and value.size > len('""')))
    return structs.replace(value, cut=is_blank)


def _model_input(span: Span) -> Value | None:
    value = _marked(span.input, is_extract=True)
    if value is None or value is span.input:
        return value
    fields = data if type(data := value.data) is dict else {}
    text = next((fields[name] for name in _MESSAGE_FIELDS if type(fields.get(name)) is str), value.text)
    for reply in span.replies or ():  # a user's message may follow the replies
        shown = reply.output.preview if reply.output else ""
        text = text.removeprefix(shown).lstrip("\n") if text.startswith(shown) else ""
    if text.strip(CUT) and value.hash:
        value.messages = [NewMessage("user", text, bool(value.cut) and text.endswith(CUT), -1, value.hash)]
    value.cut = True
    return value
