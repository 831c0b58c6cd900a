"""Reads the previews of format 1, which cut text and JSON at 500 characters without saying so.

It also stored a model call's words and tool calls as one text, and its new messages as another.
"""

import re
from contextlib import suppress

from msgspec import structs

from backtrail.trace.records import PREVIEW_CHARS, NewMessage, Span, Value
from backtrail.trace.shortening import CUT
from backtrail.trace.values import encode

_RECORDS = re.compile(r'[\[\s]*\{\s*"')
_HALF_AN_ESCAPE = re.compile(r"(?<!\\)((?:\\\\)*)\\(?:u[0-9a-f]{0,3})?$")
_MESSAGE_FIELDS = ("messages", "input", "contents", "prompt", "history")


def upgrade_previews(span: Span) -> None:
    """Give the values of a span in format 1 today's form. Pass a copy, since the span is changed."""
    if not any(value and value.cut is None for value in (span.input, span.output, span.request)):
        return
    span.request = _marked(span.request)
    span.input = _model_input(span) if span.kind == "model" else _marked(span.input)
    span.output = _words_beside_calls(span) if span.asks else _marked(span.output, span.kind == "model")
    span.asks = span.asks and [structs.replace(ask, input=_marked(ask.input)) for ask in span.asks]
    span.replies = span.replies and [
        structs.replace(reply, output=_marked(reply.output)) for reply in span.replies
    ]


def completed(cut: str) -> str:
    """Mark a cut text. The start of a JSON object becomes valid JSON."""
    if _RECORDS.match(cut):
        from pydantic_core import from_json

        # A number may have lost digits, so it goes, as does half an escape.
        start = _HALF_AN_ESCAPE.sub(r"\1", cut.rstrip("0123456789.-"))
        in_string = len(re.findall('"', re.sub(r"\\.", "", start))) % 2
        with suppress(ValueError):
            data = from_json(start + CUT * in_string, allow_partial="trailing-strings")
            return encode([*data, CUT] if type(data) is list else data | {CUT: CUT}).decode()
    return cut + CUT


def _marked(value: Value | None, is_extract: bool = False) -> Value | None:
    """`is_extract` says that the preview is a part of the value, so that the value's size tells nothing."""
    if value is None or value.cut is not None:
        return value
    preview = value.preview
    if value.data is not None:  # arguments were shortened field by field
        return structs.replace(value, cut=value.size > PREVIEW_CHARS and f'{CUT}"' in preview)
    if len(preview) >= PREVIEW_CHARS and value.size != len(encode(preview)):
        return structs.replace(value, preview=completed(preview), cut=True)
    is_blank = not preview and (bool(value.not_kept) or (not is_extract and value.size > len('""')))
    return structs.replace(value, cut=is_blank)


def _words_beside_calls(span: Span) -> Value | None:
    value = span.output
    if value is None or value.cut is not None or not span.asks:
        return value
    words = value.preview.partition(f"→ {span.asks[0].name}(")[0].strip().removesuffix(CUT)
    # Only the first sentence was stored, and nothing says whether there were more.
    return structs.replace(value, preview=words and f"{words} {CUT}", cut=bool(words))


def _model_input(span: Span) -> Value | None:
    value = _marked(span.input, is_extract=True)
    if value is None or value is span.input:
        return value
    fields = data if type(data := value.data) is dict else {}
    text = next((fields[name] for name in _MESSAGE_FIELDS if type(fields.get(name)) is str), value.preview)
    for reply in span.replies or ():  # a user's message may follow the replies
        shown = reply.output.preview if reply.output else ""
        text = text.removeprefix(shown).lstrip("\n") if text.startswith(shown) else ""
    if text.strip(CUT) and value.hash:
        value.messages = [NewMessage("user", text, bool(value.cut) and text.endswith(CUT), -1, value.hash)]
    value.cut = True
    return value
