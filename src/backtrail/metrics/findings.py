"""What deserves a look in one agent's runs, in plain sentences with the runs behind them."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from msgspec import structs

from backtrail.metrics.change_points import MIN_RUNS, ChangePoint, find_change_points, share_matters
from backtrail.metrics.results import Change, Finding
from backtrail.metrics.significance import Sample, g_test, p_value
from backtrail.metrics.totals import Totals, percentiles
from backtrail.metrics.versions import VersionHistory
from backtrail.render.formatting import counted, dollars, listed, percent
from backtrail.store.interface import Grain, Rollup, RunQuery, RunScope, Store
from backtrail.store.periods import period_end
from backtrail.trace.counters import CROWDED, LOOP_CALLS, Signal
from backtrail.trace.run_metrics import Cohort, RunMetrics

EXAMPLES = 10
LATELY = timedelta(days=7)
_RISING_RISK = 0.004
_FEW_RUNS = 5


class AgentMetrics:
    """The runs of one agent in one environment. Findings never reach across either."""

    def __init__(self, store: Store, scope: RunScope, grain: Grain, cells: Sequence[Rollup]) -> None:
        self.store, self.grain, self.cells = store, grain, cells
        self.agent, self.env = cells[0].cohort.agent, cells[0].cohort.env
        self.scope = structs.replace(scope, agent=self.agent, env=self.env or "")
        self.totals = Totals(cell.tally for cell in cells)
        self.history = VersionHistory(cells, self.totals)

    def finding(self, kind: Any, text: str, counted: str, *about: object, **fields: Any) -> Finding:
        who = f"{self.agent} ({self.env})" if self.env else self.agent
        if "runs" not in fields:
            fields["runs"] = self.examples(counted)
        return Finding(
            key=":".join(map(str, (kind, self.agent, self.env or "", *about))),
            kind=kind,
            agent=self.agent,
            env=self.env,
            text=f"{who}: {text}.",
            counted=counted,
            **fields,
        )

    def examples(self, counted: str, cohorts: set[Cohort] | None = None) -> list[str]:
        """The cells say where to look, so a rare key costs no scan of all runs."""
        found: list[str] = []
        holding = [c for c in self.cells if c.tally.get(counted) and (not cohorts or c.cohort in cohorts)]
        for cell in holding[: -EXAMPLES - 1 : -1]:
            end = period_end(cell.start, self.grain)
            query = RunQuery(
                agent=self.agent,
                env=self.scope.env,
                version=cell.cohort.version,
                since=max(cell.start, self.scope.since or cell.start),
                until=min(end, self.scope.until or end),
                counted=counted,
                limit=EXAMPLES * 10 if cohorts else min(EXAMPLES, cell.tally[counted]),
            )
            runs = [run.summary for run in self.store.runs(query)]
            behind = [run.id for run in runs if not cohorts or RunMetrics(run, {}).cohort in cohorts]
            found += [run for run in behind if run not in found]
            if len(found) >= EXAMPLES:
                break
        return found[:EXAMPLES]


def version_findings(traffic: AgentMetrics) -> tuple[list[Finding], list[Finding]]:
    """Changes for the worse and for the better. All that moved with one change is one sentence."""
    moved: dict[tuple[bool, frozenset[Change]], list[ChangePoint]] = {}
    for shift in find_change_points(traffic.history):
        moved.setdefault((shift.split.z > 0, frozenset(shift.changes)), []).append(shift)
    worded = [(worse, _version_finding(traffic, shifts, worse)) for (worse, _), shifts in moved.items()]
    return [found for worse, found in worded if worse], [found for worse, found in worded if not worse]


def _version_finding(traffic: AgentMetrics, shifts: Sequence[ChangePoint], worse: bool) -> Finding:
    measure, split, changes, cohorts = shifts[0]
    verb = "rose" if worse else "fell"
    moves = [
        f"{what.name} {verb} from {what.worded(at.before.mean)} to {what.worded(at.after.mean)}"
        for what, at, *_ in shifts
    ]
    text = (
        f"with {listed([str(change) for change in changes])}, {listed(moves)} "
        f"({counted(split.before.size, 'run')} before, {split.after.size:,} after)"
    )
    behind = (
        Signal.WITH_TOOL.key(split.part.name, split.later[0], measure.counted)
        if split.tool
        else measure.counted
    )
    return traffic.finding(
        "change",
        text,
        behind,
        *sorted(f"{change.subject} {change.name or ''} {change.after}" for change in changes),
        runs=traffic.examples(behind, cohorts),
        changes=list(changes),
        p_value=min(p_value(shift.split.z) for shift in shifts),
    )


def rising(traffic: AgentMetrics) -> Iterator[Finding]:
    """The last week, or the last third of a shorter range, against the two weeks before."""
    cells, grain = traffic.cells, traffic.grain
    if not (traffic.totals.counts(Signal.WITH_REJECTION_KIND) or traffic.totals.counts(Signal.WITH_RETRY)):
        return
    if grain == "month":
        newest = traffic.store.runs(RunQuery(**structs.asdict(traffic.scope), limit=1))
        since = (newest[0].at if newest else cells[-1].start).replace(
            hour=0, minute=0, second=0, microsecond=0
        )
        since = max(since - 3 * LATELY, traffic.scope.since or cells[0].start)
        cells, grain = traffic.store.rollups(structs.replace(traffic.scope, since=since), "day"), "day"
    if not cells:
        return
    end = period_end(cells[-1].start, grain)
    turn = end - min(LATELY, (end - cells[0].start) / 3)
    earlier = [cell.tally for cell in cells if turn - 2 * LATELY <= cell.start < turn]
    lately = [cell.tally for cell in cells if cell.start >= turn]
    watched = {
        Signal.WITH_REJECTION_KIND.key(kind): f"a call rejected as “{kind}”"
        for kind in traffic.totals.counts(Signal.WITH_REJECTION_KIND)
    }
    watched |= {
        Signal.WITH_RETRY.key(name): f"a retry of {name}" for name in traffic.totals.counts(Signal.WITH_RETRY)
    }
    for name, what in watched.items():
        before, after = (
            Sample(sum(tally[Signal.RUNS] for tally in side), sum(tally.get(name, 0) for tally in side))
            for side in (earlier, lately)
        )
        if min(before.size, after.size) < MIN_RUNS or not share_matters(before, after):
            continue
        if (chance := p_value(g_test(before, after))) < _RISING_RISK / len(watched):
            text = f"runs with {what} are rising: {percent(after.mean)} lately, {percent(before.mean)} before"
            yield traffic.finding("rising", text, name, *name.split("\t"), p_value=chance)


def loops(traffic: AgentMetrics) -> Iterator[Finding]:
    if runs := traffic.totals[Signal.LOOPED]:
        text = (
            f"{counted(runs, 'run')} made the same call {LOOP_CALLS} times or more, which looks like a loop"
        )
        yield traffic.finding("loops", text, Signal.LOOPED.key())


def long_run(traffic: AgentMetrics) -> Iterator[Finding]:
    for unit in (Signal.STEPS, Signal.TURNS):
        lengths = percentiles(traffic.totals.spread(unit))
        median, longest = lengths["p50"], lengths["max"]
        if lengths["count"] >= _FEW_RUNS and median and longest >= max(3 * median, 5):
            text = (
                f"the longest run has {longest} {unit}, {longest / median:.3g} times the median of {median}, "
                "so look for loops"
            )
            yield traffic.finding("long_run", text, unit.key(longest))
            return


def cost_tail(traffic: AgentMetrics) -> Iterator[Finding]:
    cost = percentiles(traffic.totals.spread(Signal.COST))
    if cost and cost["count"] >= _FEW_RUNS and cost["p90"] >= 3 * cost["p50"] > 0:
        text = (
            f"p90 cost is {dollars(cost['p90'])}, {cost['p90'] / cost['p50']:.2g} times the median of "
            f"{dollars(cost['p50'])}, so a few runs make much of the bill"
        )
        dearest = max(map(int, traffic.totals.counts(Signal.COST_BAND)))
        yield traffic.finding("cost_tail", text, Signal.COST_BAND.key(dearest))


def crowded_context(traffic: AgentMetrics) -> Iterator[Finding]:
    if runs := traffic.totals[Signal.CROWDED]:
        text = f"{counted(runs, 'run')} filled more than {percent(CROWDED)} of the model's context window"
        yield traffic.finding("context", text, Signal.CROWDED.key())


PATTERNS: tuple[Callable[[AgentMetrics], Iterator[Finding]], ...] = (
    rising,
    loops,
    long_run,
    cost_tail,
    crowded_context,
)
