"""Lists, groups, finds and shows runs."""

import re
from collections import Counter
from typing import Any

from msgspec import Struct, structs

from backtrail.api.filters import takes_filters
from backtrail.api.long_reads import make_room_for
from backtrail.api.query import group_sort, run_query, run_sort
from backtrail.api.registry import operation
from backtrail.api.syntax import known_field
from backtrail.diagnosis.suspects import Suspect, find_suspects
from backtrail.errors import BacktrailError, NotFound
from backtrail.render.outline import title
from backtrail.retention.policy import why_gone
from backtrail.store.fields import FIELDS, field_values
from backtrail.store.interface import RunGroup, StoredRun
from backtrail.store.query import RunQuery
from backtrail.trace.records import Feedback, Span, Summary
from backtrail.trace.run_metrics import RunMetrics
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace

_ID_AT_END = re.compile(r"(?:^|-\d{4}-\d\d-\d\d-)([0-9a-f]{1,32})$")
_POSITION = re.compile(r"@(\d{1,15})").fullmatch
_RUNS_SAMPLED = 500  # for the names of tags and scores


class RunView(Struct):
    run: Summary
    spans: list[Span]  # in tree order; empty once the detail is gone
    suspects: list[Suspect]
    feedback: list[Feedback]
    pinned: bool
    gone: str | None  # why the spans are missing
    assessments: list[Feedback] = []  # results of checks, and scores that were given from outside the run


class QueryField(Struct):
    name: str
    kind: str
    about: str
    choices: tuple[str, ...]


@operation()
@takes_filters()
def runs(
    workspace: Workspace,
    /,
    *,
    sort: str | None = None,
    before: str | None = None,
    after: str | None = None,
    limit: int = 50,
    **filters: Any,
) -> list[StoredRun]:
    """List the runs that pass the filters, newest first unless `sort` is given. A `limit` of 0 is all."""
    query = run_query(workspace, filters)
    query.limit, query.sort = _checked(limit), run_sort(sort) if sort else None
    if not query.sort:
        query.before, query.after = before, after
        return workspace.store.runs(query)
    if before:
        query.skip = _position(before) + 1
    elif after:
        end = _position(after)
        query.limit = min(query.limit or end, end)
        query.skip = end - query.limit
        if not end:
            return []
    found = workspace.store.runs(query)
    for position, run in enumerate(found, query.skip):
        run.position = position
    return found


@operation()
@takes_filters()
def run_groups(
    workspace: Workspace, /, *, group_by: str, sort: str | None = None, limit: int = 50, **filters: Any
) -> list[RunGroup]:
    """Give the figures for each value of a field, the one with most runs first. A `limit` of 0 is all."""
    query, (field, _) = run_query(workspace, filters), known_field(group_by)
    query.limit, query.sort = _checked(limit), group_sort(sort, field) if sort else None
    return workspace.store.groups(query, field)


@operation()
def query_fields(workspace: Workspace) -> list[QueryField]:
    """List the fields that a query can use, with the tags and scores of recent runs."""
    members = field_names(workspace, RunQuery())
    return [
        QueryField(name, field.kind, field.about, field.choices)
        for field in FIELDS.values()
        if field.listed
        for name in (
            field.name,
            *(name for name in members if name.startswith(field.name) and "." in field.name),
        )
    ]


def field_names(workspace: Workspace, query: RunQuery) -> list[str]:
    """Return names such as `tag.plan` from the query's newest runs, the most used first."""
    families = [field for field in FIELDS.values() if field.name.endswith(".")]
    names: Counter[str] = Counter()
    for run in workspace.store.runs(structs.replace(query, limit=_RUNS_SAMPLED)):
        labels, numbers = field_values(RunMetrics(run.summary, {}), families)
        names.update(sorted(labels.keys() | numbers.keys()))
    return [name for name, _ in names.most_common(100)]


@operation()
def find_run(workspace: Workspace, run: str) -> StoredRun:
    """Find a run by its id, a unique start of one, its name, `last` or `last-failed`."""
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
    """Return a run's summary, tree and suspects."""
    store, found = workspace.store, find_run(workspace, run)
    make_room_for(found.summary)
    spans = store.spans(found.summary.id)
    tree = build_tree(spans) if spans else []
    suspects = find_suspects(store, found, tree) if tree else []
    gone = None if tree else why_gone(found, workspace.settings.retention)
    feedback = store.feedback(found.summary.id, assessments=True)
    reports = [each for each in feedback if not each.assessment]
    assessments = [each for each in feedback if each.verdict in ("score", "check")]
    return RunView(found.summary, tree, suspects, reports, found.pinned, gone, assessments)


def find_span(spans: list[Span], name: str) -> Span:
    """Find a span by its id, a unique start of one, or a name that only it has, as recorded or as shown."""
    found = (
        [span for span in spans if span.name == name]
        or [span for span in spans if title(span) == name]
        or [span for span in spans if span.id.startswith(name.lower())]
    )
    if not found:
        raise NotFound(
            f"This run has no span {name!r}. `backtrail show RUN --ids` lists their ids. "
            "For a suspect in an earlier request, name that request's run."
        )
    if len(found) > 1:
        some = ", ".join(span.id for span in found[:5])
        raise BacktrailError(f"Several spans match {name!r}. Give the id of one, such as {some}.")
    return found[0]


def _checked(limit: int) -> int:
    if limit < 0:
        raise BacktrailError("The limit cannot be negative. A limit of 0 lists everything.")
    return min(limit, 2**59)


def _position(cursor: str) -> int:
    if not (found := _POSITION(cursor)):
        raise BacktrailError("That cursor belongs to a list in another order. Start from the first page.")
    return int(found[1])
