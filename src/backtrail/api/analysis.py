"""Gives signals and findings, and compares runs."""

from msgspec import structs

from backtrail.api.long_reads import make_room_for
from backtrail.api.query import run_query
from backtrail.api.registry import operation
from backtrail.api.runs import field_names, find_run
from backtrail.diagnosis.compare import Comparison, compare_runs
from backtrail.diagnosis.run_tree import GoodRuns, RunTree, most_alike
from backtrail.errors import BacktrailError, Expired, NotFound
from backtrail.metrics.query import MetricsQuery
from backtrail.metrics.results import Finding, Signals
from backtrail.metrics.signals import read_signals
from backtrail.retention.policy import why_gone
from backtrail.store.interface import Grain, StoredRun
from backtrail.store.query import RunScope, Sort
from backtrail.trace.times import parse_time
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace

_RUNS_BROKEN_DOWN, _TAGS, _GROUPS = 50_000, 5, 10


@operation()
def signals(
    workspace: Workspace,
    agent: str | None = None,
    env: str | None = None,
    version: str | None = None,
    since: str | None = None,
    until: str | None = None,
    grain: Grain | None = None,
) -> Signals:
    """Give distributions, counts and findings. By default the periods' grain suits the range."""
    scope = _scope(agent, env, version, since, until)
    found = read_signals(MetricsQuery(workspace.store, scope, workspace.settings, grain))
    if found.runs:
        _add_breakdowns(workspace, found, scope)
    return found


@operation()
def findings(
    workspace: Workspace,
    agent: str | None = None,
    env: str | None = None,
    version: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> list[Finding]:
    """List what deserves a look, including the alerts that are crossed."""
    return MetricsQuery(
        workspace.store, _scope(agent, env, version, since, until), workspace.settings
    ).findings()


@operation()
def compare(workspace: Workspace, run: str, other: str | None = None) -> Comparison:
    """Compare two runs. The second defaults to a replay's original, or the last good run like the first."""
    found = find_run(workspace, run)
    recorded = run_tree(workspace, found)
    if other:
        return compare_runs(recorded, run_tree(workspace, find_run(workspace, other)))
    if original := found.summary.replay_of:
        return compare_runs(run_tree(workspace, find_run(workspace, original)), recorded)
    if good := most_alike(recorded, list(GoodRuns(workspace.store, found))):
        return compare_runs(good, recorded)
    raise NotFound(
        f"No other good run of {found.summary.agent} in the same environment still has its detail. "
        f"Name a second run: backtrail compare {found.summary.id[:8]} RUN"
    )


def _add_breakdowns(workspace: Workspace, found: Signals, scope: RunScope) -> None:
    """Group the runs by several fields. That reads the runs themselves, so only the newest are taken."""
    query = run_query(workspace, structs.asdict(scope))
    newer = 0
    for period in reversed(found.periods):
        newer += period.runs
        if newer > _RUNS_BROKEN_DOWN:
            since = max(period.start, query.since or period.start)
            newest_first = Sort("time", descending=True)
            place = structs.replace(query, since=since, sort=newest_first, skip=_RUNS_BROKEN_DOWN, limit=1)
            for oldest in workspace.store.runs(place):
                found.breakdowns_since = query.since = oldest.at
            break
    tags = [name for name in field_names(workspace, query) if name.startswith("tag.")]
    query.sort, query.limit = Sort("cost", descending=True), _GROUPS
    for field, groups in workspace.store.breakdowns(query, ["agent", "model", "user", *tags[:_TAGS]]).items():
        if any(group.key is not None for group in groups):
            found.breakdowns[field] = groups


def _scope(
    agent: str | None, env: str | None, version: str | None, since: str | None, until: str | None
) -> RunScope:
    start, end = (parse_time(time) if time else None for time in (since, until))
    if start and end and start > end:
        raise BacktrailError(f"The range starts ({since}) after it ends ({until}). Swap the two times.")
    return RunScope(agent=agent or None, env=env, version=version or None, since=start, until=end)


def run_tree(workspace: Workspace, run: StoredRun) -> RunTree:
    make_room_for(run.summary)
    if spans := workspace.store.spans(run.summary.id):
        return RunTree(run.summary, build_tree(spans))
    raise Expired(f"{run.summary.name} cannot be compared. {why_gone(run, workspace.settings.retention)}")
