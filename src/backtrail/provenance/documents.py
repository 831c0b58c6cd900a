"""Traces the figures in an answer to the documents that the run retrieved."""

import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from backtrail.llm.documents import RetrievedDocument, read_documents
from backtrail.provenance.context import ModelContext
from backtrail.provenance.context_items import ContextItem
from backtrail.provenance.figures import Figure, figures_in
from backtrail.trace.records import Source, Span

_MAX_CHARS = 500_000  # of the documents that one run holds in memory
MAX_UNTRACED = 100  # figures of one run
_PLAIN_WORDS = re.compile(r'[^"\\\n\r\t]{8,40}')  # these read the same in any prompt or JSON


class Retrieval(NamedTuple):
    name: str | None
    call: str | None
    documents: Sequence[RetrievedDocument]
    started_at: datetime | None = None


class UntracedFigure(NamedTuple):
    """A figure of a stored answer that no document is known to hold."""

    turn: str
    value: str
    said_at: datetime | None


class Retrievals:
    """Holds the raw text of a run's latest documents."""

    def __init__(self) -> None:
        self._by_span: dict[str | None, tuple[Retrieval, int]] = {}

    @property
    def size(self) -> int:
        return sum(size for _, size in list(self._by_span.values()))

    def add(self, retrieval: Retrieval) -> None:
        self._by_span[retrieval.call] = retrieval, sum(200 + len(each.text) for each in retrieval.documents)
        while len(self._by_span) > 1 and self.size > _MAX_CHARS:
            self._by_span.pop(next(iter(self._by_span)), None)

    def before(self, time: datetime | None) -> list[Retrieval]:
        """Return the retrievals that had started by this time, the latest first."""
        held = (retrieval for retrieval, _ in reversed(list(self._by_span.values())))
        return [each for each in held if not (time and each.started_at and each.started_at > time)]


def cite_documents(sources: Iterable[Source], retrievals: Sequence[Retrieval], context: ModelContext) -> None:
    """Point each figure at a document that holds it, unless something else had given it to the model."""
    replies = (Retrieval(item.tool, item.call, read_documents(item.content)) for item in context.replies)
    texts = [
        (retrieval, document.id or document.source or f"#{number}", ContextItem("tool", document.text))
        for retrieval in (*retrievals, *replies)
        for number, document in enumerate(retrieval.documents, 1)
    ]
    for source in sources if texts else ():
        is_open = source.doubt in ("unsourced", "loose")
        if (is_open or not (source.doubt or source.detail)) and (
            figure := next(figures_in(source.value), None)
        ):
            for retrieval, label, text in texts:
                if _holds(text, figure) and (is_open or _was_read_in(source, text, context)):
                    source.origin, source.tool, source.call = "tool", retrieval.name, retrieval.call
                    source.document, source.doubt, source.detail = label, None, None
                    break


def untraced_figures(turn: Span) -> list[UntracedFigure]:
    """Return the figures of an answer that a retrieval might explain, if its span arrives later."""
    return [
        UntracedFigure(turn.id, source.value, turn.started_at)
        for source in turn.sources or ()
        if source.doubt in ("unsourced", "loose")
        or not (source.doubt or source.detail or source.origin == "tool")
    ]


def figures_held(
    document: RetrievedDocument, retrieved_at: datetime | None, figures: Iterable[UntracedFigure]
) -> list[Source]:
    """Return the figures that this document holds, and that were said after it was found."""
    later = [each for each in figures if not (retrieved_at and each.said_at and retrieved_at > each.said_at)]
    text = ContextItem("tool", document.text if later else "")
    return [
        Source(None, each.value, "tool", call=each.turn)
        for each in later
        if (figure := next(figures_in(each.value), None)) and _holds(text, figure)
    ]


def _holds(text: ContextItem, figure: Figure) -> bool:
    if figure.days:
        return any(map(text.holds_day, figure.days))
    return any(text.holds_number(number, 0) for number in figure.numbers) or text.holds(figure.text.lower())


def _was_read_in(source: Source, document: ContextItem, context: ModelContext) -> bool:
    """Return whether the prompt or reply that the figure was found in quotes this document."""
    start = _PLAIN_WORDS.search(document.text)
    places = (item for item in context.near if (item.origin, item.call) == (source.origin, source.call))
    return bool(start and any(start[0] in item.text for item in places))
