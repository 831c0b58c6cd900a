"""Finds what deserves a look in one agent's runs, and words it with the runs behind it."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from msgspec import structs

from backtrail.metrics.change_points import MIN_RUNS, ChangePoint, find_change_points, share_matters
from backtrail.metrics.results import Condition, Finding, FindingKind
from backtrail.metrics.significance import Sample, g_test, p_value
from backtrail.metrics.totals import Totals, any_of, grouped, percentiles
from backtrail.metrics.versions import CohortRuns, VersionedPart, VersionHistory, compared_keys
from backtrail.render.formatting import counted, dollars, listed, percent
from backtrail.store.interface import Grain, Rollup, Store, StoredRun
from backtrail.store.periods import period_end
from backtrail.store.query import RunQuery, RunScope
from backtrail.trace.counters import CROWDED, LOOP_CALLS, MILLISECOND, Signal
from backtrail.trace.run_metrics import Cohort, RunMetrics

EXAMPLES = 10
LATELY = timedelta(days=7)
_RISING_RISK = 0.004
_FEW_RUNS = 5
_MOST_TERMS = 12  # so that a query stays within its limit of length


class AgentMetrics:
    """Holds the runs of one agent in one environment. A finding never spans several of either."""

    def __init__(self, store: Store, scope: RunScope, grain: Grain, rollups: Sequence[Rollup]) -> None:
        self.store, self.grain, self.rollups = store, grain, rollups
        self.agent, self.env = rollups[0].cohort.agent, rollups[0].cohort.env
        self.scope = structs.replace(scope, agent=self.agent, env=self.env or "")
        self.totals = Totals(rollup.counters for rollup in rollups)
        self._compared = compared_keys(self.totals.by_key)
        self.history = VersionHistory(rollups, grain, self._compared, self)

    def scope_between(self, since: datetime, until: datetime) -> RunScope:
        scope = self.scope
        return structs.replace(
            scope, since=max(since, scope.since or since), until=min(until, scope.until or until)
        )

    def rollups_between(self, since: datetime, until: datetime, grain: Grain) -> list[Rollup]:
        found = self.store.rollups(self.scope_between(since, until), grain, self._compared)
        return [rollup for rollup in found if rollup.counters.get(Signal.RUNS)]

    def runs_between(self, since: datetime, until: datetime) -> list[StoredRun]:
        return self.store.runs(RunQuery(**structs.asdict(self.scope_between(since, until)), limit=0))

    def finding(
        self,
        kind: FindingKind,
        text: str,
        counted: str,
        *about: object,
        among: Sequence[CohortRuns] = (),
        scope: RunScope | None = None,
        **fields: Any,
    ) -> Finding:
        """Return a finding on the runs with a `counted` key, among some groups or else within a scope."""
        who = f"{self.agent} ({self.env})" if self.env else self.agent
        if among:
            scope = self.scope_between(among[0].start, max(group.end for group in among))
        scope = scope or self.scope
        return Finding(
            key=":".join(map(str, (kind, self.agent, self.env or "", *about))),
            kind=kind,
            agent=self.agent,
            env=self.env,
            text=f"{who}: {text}.",
            runs=self._examples_among(counted, among) if among else self._examples(counted, scope),
            since=scope.since,
            until=scope.until,
            counted=counted,
            **fields,
        )

    def _examples(self, counted: str, scope: RunScope) -> list[str]:
        """Return the newest few runs. The rollups say where to look, so a rare key costs no full scan."""
        keys = counted.split("\n")
        holding = {rollup.start for rollup in self.rollups if any(map(rollup.counters.get, keys))}
        found: list[str] = []
        for start in sorted(holding, reverse=True):
            end = period_end(start, self.grain)
            if len(found) == EXAMPLES or end <= (scope.since or start):
                break
            within = self.scope_between(max(start, scope.since or start), end)
            query = RunQuery(**structs.asdict(within), counted=counted, limit=EXAMPLES - len(found))
            found += [run.summary.id for run in self.store.runs(query)]
        return found

    def _examples_among(self, counted: str, groups: Sequence[CohortRuns]) -> list[str]:
        """Return the newest few runs of these groups, by one of the `compared_keys`."""
        found: dict[str, None] = {}
        keys = counted.split("\n")
        holding = [group for group in groups if any(map(group.counters.get, keys))]
        for group in holding[: -EXAMPLES - 1 : -1]:
            scope = structs.replace(self.scope_between(group.start, group.end), version=group.cohort.version)
            runs = self.store.runs(RunQuery(**structs.asdict(scope), counted=counted, limit=EXAMPLES * 10))
            found |= {
                run.summary.id: None for run in runs if RunMetrics(run.summary, {}).cohort == group.cohort
            }
            if len(found) >= EXAMPLES:
                break
        return list(found)[:EXAMPLES]


def version_findings(metrics: AgentMetrics) -> tuple[list[Finding], list[Finding]]:
    """Return the changes for the worse and for the better. All that one change moved is one finding."""
    moved = grouped(
        find_change_points(metrics.history),
        lambda point: (point.split.z > 0, frozenset(point.changes), point.split.deployment.start),
    )
    worded = [(worse, _version_finding(metrics, points, worse)) for (worse, *_), points in moved.items()]
    return [found for worse, found in worded if worse], [found for worse, found in worded if not worse]


def _version_finding(metrics: AgentMetrics, points: Sequence[ChangePoint], worse: bool) -> Finding:
    measure, split, changes, after = points[0]
    deployment, history = split.deployment, metrics.history
    conditions, after = _selecting(after, history.groups[split.tool], split.tool)
    # The figures are those of the runs that the finding's filters list.
    moves = [
        f"{what.name} {what.verbs[worse]} from {what.worded(at.before.mean)} "
        f"to {what.worded((what.total(after) if what is measure else at.after).mean)}"
        for what, at, *_ in points
    ]
    sizes = counted(split.before.size, "run"), f"{measure.total(after).size:,}"
    compared = "{} beside it, {} with it" if split.canary else "{} before, {} after"
    text = f"with {listed([str(change) for change in changes])}, {listed(moves)} ({compared.format(*sizes)})"
    if split.alone and deployment.end < history.end:
        text += f". It was last in use on {deployment.end - MILLISECOND:%Y-%m-%d}"
    keys = [measure.key]
    if tool := split.tool:
        keys = sorted({Signal.WITH_TOOL.key(tool.name, group.versions[tool], measure.key) for group in after})
    return metrics.finding(
        "change",
        text,
        any_of(keys),
        *sorted(f"{change.subject} {change.name or ''} {change.after}" for change in changes),
        *([deployment.start.date()] if split.change.returned else []),
        among=after,
        conditions=conditions,
        changes=list(changes),
        p_value=min(p_value(point.split.z) for point in points),
    )


def _selecting(
    wanted: Sequence[CohortRuns], groups: Sequence[CohortRuns], tool: VersionedPart | None
) -> tuple[list[Condition], list[CohortRuns]]:
    """Return query terms that select the wanted groups within their time range, and all that they select.

    That can be a few runs more: in the hour of a change, no term parts two deployments of one version.
    """
    start, end = wanted[0].start, max(group.end for group in wanted)
    tool_versions = {group.versions[tool] for group in wanted} if tool else set()
    within = [
        group
        for group in groups
        if start <= group.start < end and (not tool or group.versions[tool] in tool_versions)
    ]
    terms = {group.cohort: _terms_of(group.cohort) for group in within}
    own = [terms[group.cohort] for group in wanted]
    shared, used = set.intersection(*own), set.union(*own)
    required = {term for term in shared if any(term not in some for some in terms.values())}
    foreign = (some - used for some in terms.values() if required <= some)
    excluded = set(sorted({min(some) for some in foreign if some})[:_MOST_TERMS])
    selected = [g for g in within if required <= terms[g.cohort] and excluded.isdisjoint(terms[g.cohort])]
    return [*sorted(required), *(structs.replace(term, negated=True) for term in sorted(excluded))], selected


def _terms_of(cohort: Cohort) -> set[Condition]:
    return {
        *([Condition("version", cohort.version)] if cohort.version else []),
        *(Condition("model", model) for model in cohort.models),
        *(Condition("prompt", prompt) for prompt in cohort.prompts if "@" in prompt),
    }


def rising(metrics: AgentMetrics) -> Iterator[Finding]:
    """Compare the last week, or the last third of a shorter range, with the two weeks before it."""
    rollups, grain = metrics.rollups, metrics.grain
    if not (metrics.totals.counts(Signal.WITH_REJECTION_KIND) or metrics.totals.counts(Signal.WITH_RETRY)):
        return
    if grain == "month":
        newest = metrics.store.runs(RunQuery(**structs.asdict(metrics.scope), limit=1))
        since = (newest[0].at if newest else rollups[-1].start).replace(
            hour=0, minute=0, second=0, microsecond=0
        )
        since = max(since - 3 * LATELY, metrics.scope.since or rollups[0].start)
        rollups, grain = metrics.store.rollups(structs.replace(metrics.scope, since=since), "day"), "day"
    if not rollups:
        return
    end = period_end(rollups[-1].start, grain)
    turn = end - min(LATELY, (end - rollups[0].start) / 3)
    earlier = [rollup.counters for rollup in rollups if turn - 2 * LATELY <= rollup.start < turn]
    lately = [rollup.counters for rollup in rollups if rollup.start >= turn]
    watched = {
        Signal.WITH_REJECTION_KIND.key(kind): f"a call rejected as “{kind}”"
        for kind in metrics.totals.counts(Signal.WITH_REJECTION_KIND)
    }
    watched |= {
        Signal.WITH_RETRY.key(name): f"a retry of {name}" for name in metrics.totals.counts(Signal.WITH_RETRY)
    }
    for name, what in watched.items():
        before, after = (
            Sample(
                sum(counters[Signal.RUNS] for counters in side),
                sum(counters.get(name, 0) for counters in side),
            )
            for side in (earlier, lately)
        )
        if min(before.size, after.size) < MIN_RUNS or not share_matters(before, after):
            continue
        if (chance := p_value(g_test(before, after))) < _RISING_RISK / len(watched):
            text = f"runs with {what} are rising: {percent(after.mean)} lately, {percent(before.mean)} before"
            since = min(rollup.start for rollup in rollups if rollup.start >= turn)
            recent = metrics.scope_between(since, end)
            yield metrics.finding("rising", text, name, *name.split("\t"), scope=recent, p_value=chance)


def loops(metrics: AgentMetrics) -> Iterator[Finding]:
    if runs := metrics.totals[Signal.LOOPED]:
        text = (
            f"{counted(runs, 'run')} made the same call {LOOP_CALLS} times or more, which looks like a loop"
        )
        yield metrics.finding("loops", text, Signal.LOOPED.key())


def long_run(metrics: AgentMetrics) -> Iterator[Finding]:
    for unit in (Signal.STEPS, Signal.TURNS):
        lengths = percentiles(metrics.totals.spread(unit))
        median, longest = lengths["p50"], lengths["max"]
        if lengths["count"] >= _FEW_RUNS and median and longest >= max(3 * median, 5):
            text = (
                f"the longest run has {longest} {unit}, {longest / median:.3g} times the median of {median}, "
                "so look for loops"
            )
            yield metrics.finding("long_run", text, unit.key(longest))
            return


def cost_tail(metrics: AgentMetrics) -> Iterator[Finding]:
    cost = percentiles(metrics.totals.spread(Signal.COST))
    if cost and cost["count"] >= _FEW_RUNS and cost["p90"] >= 3 * cost["p50"] > 0:
        text = (
            f"p90 cost is {dollars(cost['p90'])}, {cost['p90'] / cost['p50']:.2g} times the median of "
            f"{dollars(cost['p50'])}, so a few runs make much of the bill"
        )
        costliest = max(map(int, metrics.totals.counts(Signal.COST_BAND)))
        yield metrics.finding("cost_tail", text, Signal.COST_BAND.key(costliest))


def crowded_context(metrics: AgentMetrics) -> Iterator[Finding]:
    if runs := metrics.totals[Signal.CROWDED]:
        text = f"{counted(runs, 'run')} filled more than {percent(CROWDED)} of the model's context window"
        yield metrics.finding("context", text, Signal.CROWDED.key())


PATTERNS: tuple[Callable[[AgentMetrics], Iterator[Finding]], ...] = (
    rising,
    loops,
    long_run,
    cost_tail,
    crowded_context,
)
