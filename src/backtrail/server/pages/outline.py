"""Lays out a run's tree as the rows of a page."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence

from backtrail.render.outline import OutlineLine, folded, is_plumbing
from backtrail.server.pages.pagination import Gap, windowed
from backtrail.trace.records import Span

_ERRORS_IN_VIEW = 50  # on each side of the chosen span


class Outline:
    """Holds the rows of a tree. The spans in `in_view` are shown however long it is."""

    def __init__(self, tree: Sequence[Span], in_view: Collection[str], everything: bool) -> None:
        self.lines = list(_without_implicit_steps(folded(tree, everything=everything), in_view))
        self.others = sum(map(is_plumbing, tree))
        self._in_view = in_view
        times = [(span.started_at.timestamp(), span.duration_s or 0) for span in tree if span.started_at]
        self._start = min((start for start, _ in times), default=0.0)
        self.seconds = max((start - self._start + length for start, length in times), default=0.0)

    def rows(self, chosen: Span) -> Iterator[OutlineLine | Gap]:
        lines = self.lines
        places = {line.span.id: place for place, line in enumerate(lines) if line.span.id in self._in_view}
        centre = places.get(chosen.id, 0)
        errors = [place for place, line in enumerate(lines) if line.span.status in ("error", "rejected")]
        here = bisect_left(errors, centre)
        landmarks = [*places.values(), *errors[max(here - _ERRORS_IN_VIEW, 0) : here + _ERRORS_IN_VIEW]]
        for row in windowed(len(lines), centre, landmarks):
            yield row if isinstance(row, Gap) else lines[row]

    def bar(self, span: Span) -> tuple[float, float] | None:
        """Return a span's start and length in percent of the run. An open span reaches the end."""
        if not (self.seconds and span.started_at):
            return None
        left = min(100 * (span.started_at.timestamp() - self._start) / self.seconds, 98.5)
        width = 100 - left if span.status == "open" else 100 * (span.duration_s or 0) / self.seconds
        return round(left, 2), round(max(width, 1.5), 2)


def _without_implicit_steps(lines: Sequence[OutlineLine], in_view: Collection[str]) -> Iterator[OutlineLine]:
    """Leave out derived steps. The model call takes the step's row, above its tool calls."""
    step: Span | None = None
    for line in lines:
        if line.span.is_implicit_step and line.span.id not in in_view:
            step = line.span
        elif step and line.span.kind == "model" and line.span.parent == step.id:
            step = None
            yield line._replace(depth=line.depth - 1)
        else:
            yield line
