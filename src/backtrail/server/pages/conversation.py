"""Lays out a run as a conversation, with the tool calls in between."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from backtrail.server.pages.markup import fields_in
from backtrail.server.pages.pagination import Gap, windowed
from backtrail.trace.records import Span, Value

_MESSAGE_FIELDS = ("messages", "input", "contents", "prompt", "history")


class Utterance(NamedTuple):
    role: Literal["user", "agent", "tool"]
    span: Span
    text: str = ""


class Conversation:
    def __init__(self, tree: Sequence[Span], in_view: Collection[str]) -> None:
        self.lines, self._in_view = list(_utterances(tree)), in_view

    def rows(self, chosen: Span) -> Iterator[Utterance | Gap]:
        places = {
            line.span.id: place for place, line in enumerate(self.lines) if line.span.id in self._in_view
        }
        for row in windowed(len(self.lines), places.get(chosen.id, 0), places.values()):
            yield row if isinstance(row, Gap) else self.lines[row]


def _heard(span: Span) -> str:
    """Return a model call's new messages, without the parameters around them."""
    preview = _preview(span.input)
    fields = dict(fields_in(preview))
    return next((fields[name] for name in _MESSAGE_FIELDS if type(fields.get(name)) is str), preview)


def said(span: Span) -> str:
    """Return a turn's own words, without the calls that its preview lists after them."""
    preview = _preview(span.output)
    return preview.partition(f"→ {span.asks[0].name}(")[0].strip() if span.asks else preview


def _preview(value: Value | None) -> str:
    return value.preview if value else ""


def _utterances(tree: Sequence[Span]) -> Iterator[Utterance]:
    root, answer, awaits_tools = tree[0], "", False
    calls = [span for span in tree if span.kind in ("model", "tool")]
    if _preview(root.input) not in ("", "{}") and not (calls and calls[0].kind == "model"):
        yield Utterance("user", root, _preview(root.input))
    for span in calls:
        if span.kind == "tool":
            yield Utterance("tool", span)
            continue
        if not (span.replies or awaits_tools) and (words := _heard(span)):
            yield Utterance("user", span, words)
        awaits_tools = bool(span.asks)
        if (answer := said(span)) or not span.asks:
            yield Utterance("agent", span, answer)
    if _preview(root.output) not in ("", "null", answer):
        yield Utterance("agent", root, _preview(root.output))
