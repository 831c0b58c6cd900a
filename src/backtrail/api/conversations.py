"""Reads the runs of a session as one conversation."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from msgspec import Struct, structs

from backtrail.api.long_reads import make_room_for
from backtrail.api.query import run_query
from backtrail.api.registry import operation
from backtrail.api.runs import find_run
from backtrail.errors import Expired, NotFound
from backtrail.metrics.totals import grouped
from backtrail.render.conversation import ConversationLine, conversation_of
from backtrail.retention.policy import why_gone
from backtrail.store.batching import slices
from backtrail.store.interface import StoredRun
from backtrail.store.query import RunQuery
from backtrail.trace.records import Feedback, Span, Summary
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace

_RUNS_AT_ONCE = 100


class SessionRun(Struct):
    run: Summary
    lines: list[ConversationLine]
    feedback: list[Feedback]
    gone: str | None  # why there are no lines


@operation()
def session(workspace: Workspace, run: str) -> list[SessionRun]:
    """Return each run of a run's session, oldest first, with what was said in it and its reports."""
    found = _run_or_session(workspace, run)
    name = None if found.summary.replay_of else found.summary.session
    runs = workspace.store.runs(RunQuery(session=name, limit=0))[::-1] if name else [found]
    return [each for each, _ in read_session(workspace, runs)]


@operation()
def conversation(workspace: Workspace, run: str) -> list[ConversationLine]:
    """Return what was said in a run's whole session, in order, with the tool calls in between."""
    runs = session(workspace, run)
    if all(each.gone for each in runs):
        raise Expired(f"What was said in {runs[-1].run.name} is no longer kept. {runs[-1].gone}")
    # An empty line that is marked as cut stands for a run whose detail has expired.
    return [
        line
        for each in runs
        for line in ([ConversationLine(each.run.id, "", "user", "", True)] if each.gone else each.lines)
    ]


def _run_or_session(workspace: Workspace, name: str) -> StoredRun:
    """Return the latest run of the session with this id, or else the run of this name.

    The session comes first, since an id such as "1041" may also be how some other run's id starts.
    """
    if name.strip() and (latest := workspace.store.runs(RunQuery(session=name, limit=1))):
        return latest[0]
    try:
        return find_run(workspace, name)
    except NotFound:  # a session's id that was masked has no index, so it is looked for last
        query = structs.replace(run_query(workspace, {"session": name}), limit=1)
        if name.strip() and (latest := workspace.store.runs(query)):
            return latest[0]
        raise


def read_session(workspace: Workspace, runs: Sequence[StoredRun]) -> Iterator[tuple[SessionRun, list[Span]]]:
    """Read runs, oldest first, so that each message shows once. Yields each with its tree."""
    store, ids = workspace.store, {run.summary.id for run in runs}
    said: set[str] = set()
    for some in slices(runs, _RUNS_AT_ONCE):
        make_room_for(*(run.summary for run in some))
        names = [run.summary.id for run in some]
        spans, reports = store.spans_of(names), grouped(store.reports_on(names), attrgetter("run"))
        for run in some:
            tree = build_tree(spans.get(run.summary.id, []))
            lines = conversation_of(tree, said, is_inner=run.summary.parent in ids)
            said.update(line.text for line in lines if line.role == "user" and line.text)
            gone = None if tree else why_gone(run, workspace.settings.retention)
            yield SessionRun(run.summary, lines, reports.get(run.summary.id, []), gone), tree
