"""Signals, findings and comparisons."""

from backtrail.analysis.compare import Comparison, compare_runs
from backtrail.analysis.recorded import Recorded, good_runs, most_alike
from backtrail.analysis.results import Finding, Signals
from backtrail.analysis.signals import read_signals
from backtrail.analysis.survey import Survey
from backtrail.errors import BacktrailError, Expired, NotFound
from backtrail.questions.registry import question
from backtrail.questions.runs import find_run
from backtrail.store.ageing import why_gone
from backtrail.store.interface import Grain, Run, Scope
from backtrail.trace.times import parse_time
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace


@question()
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
    return read_signals(Survey(workspace.store, scope, workspace.settings, grain))


@question()
def findings(
    workspace: Workspace,
    agent: str | None = None,
    env: str | None = None,
    version: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> list[Finding]:
    """What deserves a look, crossed alerts included."""
    return Survey(workspace.store, _scope(agent, env, version, since, until), workspace.settings).findings()


@question()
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
) -> Scope:
    start, end = (parse_time(time) if time else None for time in (since, until))
    if start and end and start > end:
        raise BacktrailError(f"The range starts ({since}) after it ends ({until}). Swap the two times.")
    return Scope(agent=agent or None, env=env, version=version or None, since=start, until=end)


def _recorded(workspace: Workspace, run: Run) -> Recorded:
    if spans := workspace.store.spans(run.summary.id):
        return Recorded(run.summary, build_tree(spans))
    raise Expired(f"{run.summary.name} cannot be compared. {why_gone(run, workspace.settings.retention)}")
