"""Lays out a conversation as the rows of a page."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from backtrail.api.conversations import SessionRun, read_session
from backtrail.render.conversation import ConversationLine
from backtrail.server.pages.pagination import Gap, windowed
from backtrail.server.pages.trail import Trail
from backtrail.store.interface import StoredRun
from backtrail.trace.records import Span
from backtrail.workspace import Workspace


class ConversationRow(NamedTuple):
    line: ConversationLine
    span: Span
    is_main: bool  # it is the row that stands for its span


class ConversationView:
    """Holds one run's rows. The spans in `in_view` are shown however long it is."""

    def __init__(
        self, lines: Sequence[ConversationLine], trail: Trail, in_view: Collection[str] = ()
    ) -> None:
        self.trail, self._in_view = trail, in_view
        self._places = {line.span: place for place, line in enumerate(lines)}
        self.lines = [
            ConversationRow(line, trail.tree[trail.places[line.span]], self._places[line.span] == place)
            for place, line in enumerate(lines)
        ]

    def rows(self, chosen: Span | None = None) -> Iterator[ConversationRow | Gap]:
        landmarks = [self._places[span] for span in self._in_view if span in self._places]
        for row in windowed(len(self.lines), self._places.get(chosen.id, 0) if chosen else 0, landmarks):
            yield row if isinstance(row, Gap) else self.lines[row]


class Exchange(NamedTuple):
    """One run of a session."""

    stored: StoredRun
    read: SessionRun
    layout: ConversationView


def exchanges(workspace: Workspace, runs: Sequence[StoredRun]) -> list[Exchange]:
    """Lay out some runs of a session, oldest first. Each row links to its span on its run's page."""
    return [
        Exchange(
            stored,
            read,
            ConversationView(read.lines, Trail(tree, (), f"/runs/{read.run.id}?view=conversation&span=")),
        )
        for stored, (read, tree) in zip(runs, read_session(workspace, runs), strict=True)
    ]
