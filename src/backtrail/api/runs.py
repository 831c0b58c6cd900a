"""Which runs there are, and what happened in one."""

import re

from msgspec import Struct

from backtrail.api.registry import operation
from backtrail.diagnosis.suspects import Suspect, find_suspects
from backtrail.errors import BacktrailError, NotFound
from backtrail.retention.policy import why_gone
from backtrail.store.interface import RunQuery, StoredRun
from backtrail.trace.records import BRAKES, Feedback, Span, Stop, Summary
from backtrail.trace.times import parse_time
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace

STOPS: tuple[Stop, ...] = ("answered", *BRAKES, "error", "cancelled", "running", "abandoned")
_ID_AT_END = re.compile(r"(?:^|-\d{4}-\d\d-\d\d-)([0-9a-f]{1,32})$")
_LONGEST_SEARCH = 1000


class RunView(Struct):
    run: Summary
    spans: list[Span]  # in tree order; empty once the detail is gone
    suspects: list[Suspect]
    feedback: list[Feedback]
    pinned: bool
    gone: str | None  # why there are no spans


@operation()
def runs(
    workspace: Workspace,
    *,
    agent: str | None = None,
    failed: bool | None = None,
    stop: str | None = None,
    since: str | None = None,
    until: str | None = None,
    search: str | None = None,
    env: str | None = None,
    version: str | None = None,
    session: str | None = None,
    counted: str | None = None,
    replay_of: str | None = None,
    before: str | None = None,
    after: str | None = None,
    limit: int = 50,
) -> list[StoredRun]:
    """Newest first. `search` takes words of the previews, or a raw personal value. A `limit` of 0 is all."""
    if limit < 0:
        raise BacktrailError("The limit cannot be negative. 0 lists all runs.")
    query = RunQuery(
        agent=agent,
        failed=failed,
        stop=_stop(stop),
        since=parse_time(since) if since else None,
        until=parse_time(until) if until else None,
        env=env,
        version=version,
        session=session,
        counted=counted,
        replay_of=replay_of,
        before=before,
        after=after,
        limit=min(limit, 2**62),
    )
    if search := (search or "").strip():
        if len(search) > _LONGEST_SEARCH:
            raise BacktrailError(f"A search has at most {_LONGEST_SEARCH} characters. Give a part of it.")
        query.words, query.mentions = search, workspace.handles(search)
    return workspace.store.runs(query)


@operation()
def find_run(workspace: Workspace, run: str) -> StoredRun:
    """`run` is an id, a unique start of one, a name, `last` or `last-failed`."""
    store, name = workspace.store, run.strip()
    if name in ("last", "last-failed"):
        if latest := store.runs(RunQuery(failed=(name == "last-failed") or None, limit=1)):
            return latest[0]
        nothing = "No run has failed." if name == "last-failed" else "No run is stored yet."
        raise NotFound(
            f"{nothing} `backtrail runs` lists the runs, and `backtrail doctor` says where they are."
        )
    found: list[StoredRun] = []
    if id_start := _ID_AT_END.search(name.lower()):
        found = store.runs(RunQuery(id_prefix=id_start[1], replays=True, limit=20))
        # A late root can change a run's name, so the name only decides between several.
        found = [each for each in found if each.summary.name == name] or found
    if not found:
        raise NotFound(f"No run is called {name!r}. `backtrail runs` lists them.")
    if len(found) > 1:
        some = ", ".join(each.summary.id for each in found[:3])
        raise BacktrailError(f"Several runs start with {name!r}, such as {some}. Give more of the id.")
    return found[0]


@operation()
def show(workspace: Workspace, run: str) -> RunView:
    """A run's summary, tree and suspects."""
    store, found = workspace.store, find_run(workspace, run)
    spans = store.spans(found.summary.id)
    tree = build_tree(spans) if spans else []
    suspects = find_suspects(store, found, tree) if tree else []
    gone = None if tree else why_gone(found, workspace.settings.retention)
    return RunView(found.summary, tree, suspects, store.feedback(found.summary.id), found.pinned, gone)


def find_span(spans: list[Span], name: str) -> Span:
    """`name` is an id, a unique start of one, or the name of a single span."""
    found = [span for span in spans if span.name == name] or [
        s for s in spans if s.id.startswith(name.lower())
    ]
    if not found:
        raise NotFound(f"This run has no span {name!r}. `backtrail show RUN --ids` lists their ids.")
    if len(found) > 1:
        some = ", ".join(span.id for span in found[:5])
        raise BacktrailError(f"Several spans answer to {name!r}. Give one's id, such as {some}.")
    return found[0]


def _stop(stop: str | None) -> Stop | None:
    if not stop:
        return None
    if known := next((each for each in STOPS if each == stop.lower()), None):
        return known
    raise BacktrailError(f"{stop!r} is no stop reason. They are: {', '.join(STOPS)}.")
