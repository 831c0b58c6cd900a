"""A run's tree as the rows of a page."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from backtrail.server.pages.windows import Gap, windowed
from backtrail.trace.records import Span

_TROUBLES_KEPT_IN_VIEW = 10


class Line(NamedTuple):
    span: Span
    depth: int


class Outline:
    """Spans of other kinds are folded away, and an implicit step is shown by its model call."""

    def __init__(self, tree: Sequence[Span], in_view: Collection[str], unfolded: bool) -> None:
        self.lines = list(_lines(tree, in_view, unfolded))
        self.folded = sum(span.kind == "other" for span in tree)
        self._in_view = in_view
        timed = [span for span in tree if span.started_at and span.duration_s is not None]
        self._start = min((_start_of(span) for span in timed), default=0.0)
        self.seconds = max(
            (_start_of(span) + (span.duration_s or 0) - self._start for span in timed), default=0.0
        )

    def rows(self, chosen: Span) -> Iterator[Line | Gap]:
        lines = self.lines
        places = {line.span.id: place for place, line in enumerate(lines) if line.span.id in self._in_view}
        troubles = (place for place, line in enumerate(lines) if line.span.status in ("error", "rejected"))
        landmarks = [*places.values(), *islice(troubles, _TROUBLES_KEPT_IN_VIEW)]
        for row in windowed(len(lines), places.get(chosen.id, 0), landmarks):
            yield row if isinstance(row, Gap) else lines[row]

    def bar(self, span: Span) -> tuple[float, float] | None:
        """Where it starts and how long it is, in percent of the run. An open span reaches the end."""
        if not (self.seconds and span.started_at):
            return None
        left = min(max(100 * (_start_of(span) - self._start) / self.seconds, 0), 98.5)
        width = 100 - left if span.duration_s is None else 100 * span.duration_s / self.seconds
        return round(left, 2), round(max(width, 1.5), 2)


def _start_of(span: Span) -> float:
    return span.started_at.timestamp() if span.started_at else 0.0


def _lines(tree: Sequence[Span], in_view: Collection[str], unfolded: bool) -> Iterator[Line]:
    depths: dict[str | None, int] = {}  # of a span's children
    headless: set[str | None] = set()  # implicit steps whose model call is yet to come
    for span in tree:
        depth, wanted = depths.get(span.parent, 0), span.id in in_view
        if span.kind == "step" and span.via == "derived" and not wanted:
            depths[span.id] = depth
            headless.add(span.id)
        elif span.kind == "other" and not (unfolded or wanted or span.status == "error"):
            depths[span.id] = depth
        else:
            depths[span.id] = depth + 1
            if span.kind == "model" and span.parent in headless:
                headless.remove(span.parent)
                depths[span.parent] += 1
            yield Line(span, depth)
