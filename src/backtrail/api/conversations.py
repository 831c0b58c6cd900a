"""Reads the runs of a session as one conversation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from backtrail.api.registry import operation
from backtrail.api.runs import find_run
from backtrail.errors import Expired
from backtrail.render.conversation import ConversationLine, conversation_of
from backtrail.retention.policy import why_gone
from backtrail.store.interface import RunQuery, StoredRun
from backtrail.trace.records import Span
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace


class SessionRun(NamedTuple):
    stored: StoredRun
    tree: list[Span]  # empty once the detail is gone
    lines: list[ConversationLine]


@operation()
def conversation(workspace: Workspace, run: str) -> list[ConversationLine]:
    """Return what was said in a run's whole session, in order, with the tool calls in between."""
    found = find_run(workspace, run)
    session = None if found.summary.replay_of else found.summary.session
    runs = workspace.store.runs(RunQuery(session=session, limit=0))[::-1] if session else [found]
    lines: list[ConversationLine] = []
    for each in read_session(workspace, runs):
        if each.tree:
            lines += each.lines
        elif len(runs) == 1:
            reason = why_gone(found, workspace.settings.retention)
            raise Expired(f"What was said in {found.summary.name} is no longer kept. {reason}")
        else:  # an empty line that is marked as cut stands for a run whose detail has expired
            lines.append(ConversationLine(each.stored.summary.id, "", "user", "", True, "input"))
    return lines


def read_session(workspace: Workspace, runs: Sequence[StoredRun]) -> Iterator[SessionRun]:
    """Read runs, oldest first, so that each message shows once."""
    ids = {run.summary.id for run in runs}
    said: set[str] = set()
    for run in runs:
        tree = build_tree(workspace.store.spans(run.summary.id))
        lines = conversation_of(tree, said, is_inner=run.summary.parent in ids)
        said.update(line.text for line in lines if line.role == "user" and line.text)
        yield SessionRun(run, tree, lines)
