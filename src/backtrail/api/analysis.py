"""Signals, findings and comparisons."""

from backtrail.api.registry import operation
from backtrail.api.runs import find_run
from backtrail.diagnosis.compare import Comparison, compare_runs
from backtrail.diagnosis.run_tree import RunTree, good_runs, most_alike
from backtrail.errors import BacktrailError, Expired, NotFound
from backtrail.metrics.query import MetricsQuery
from backtrail.metrics.results import Finding, Signals
from backtrail.metrics.signals import read_signals
from backtrail.retention.policy import why_gone
from backtrail.store.interface import Grain, RunScope, StoredRun
from backtrail.trace.times import parse_time
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace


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
    """Distributions, counts and findings. The grain of the periods suits the range unless given."""
    scope = _scope(agent, env, version, since, until)
    return read_signals(MetricsQuery(workspace.store, scope, workspace.settings, grain))


@operation()
def findings(
    workspace: Workspace,
    agent: str | None = None,
    env: str | None = None,
    version: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> list[Finding]:
    """What deserves a look, crossed alerts included."""
    return MetricsQuery(
        workspace.store, _scope(agent, env, version, since, until), workspace.settings
    ).findings()


@operation()
def compare(workspace: Workspace, run: str, other: str | None = None) -> Comparison:
    """Two runs side by side. One is held against the last good run like it, a replay against its original."""
    found = find_run(workspace, run)
    recorded = _recorded(workspace, found)
    if other:
        return compare_runs(recorded, _recorded(workspace, find_run(workspace, other)))
    if original := found.summary.replay_of:
        return compare_runs(_recorded(workspace, find_run(workspace, original)), recorded)
    if good := most_alike(recorded, good_runs(workspace.store, found)):
        return compare_runs(good, recorded)
    raise NotFound(
        f"No other good run of {found.summary.agent} in the same environment still has its detail. "
        f"Name a second run: backtrail compare {found.summary.id[:8]} RUN"
    )


def _scope(
    agent: str | None, env: str | None, version: str | None, since: str | None, until: str | None
) -> RunScope:
    start, end = (parse_time(time) if time else None for time in (since, until))
    if start and end and start > end:
        raise BacktrailError(f"The range starts ({since}) after it ends ({until}). Swap the two times.")
    return RunScope(agent=agent or None, env=env, version=version or None, since=start, until=end)


def _recorded(workspace: Workspace, run: StoredRun) -> RunTree:
    if spans := workspace.store.spans(run.summary.id):
        return RunTree(run.summary, build_tree(spans))
    raise Expired(f"{run.summary.name} cannot be compared. {why_gone(run, workspace.settings.retention)}")
