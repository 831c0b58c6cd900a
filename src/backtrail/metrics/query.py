"""Reads the store's rollups once, for signals and findings to share."""

from datetime import datetime, timedelta
from functools import cached_property

from msgspec import structs

from backtrail.metrics.alerts import crossed, has_run_thresholds, too_many_lost
from backtrail.metrics.findings import PATTERNS, AgentMetrics, version_findings
from backtrail.metrics.results import Finding
from backtrail.metrics.totals import grouped, ranked, summed
from backtrail.settings import Settings
from backtrail.store.interface import Grain, Store
from backtrail.store.loss_files import noted_losses
from backtrail.store.query import RunQuery, RunScope
from backtrail.trace.counters import Signal
from backtrail.trace.times import EPOCH, now

_LONGEST_WINDOW_HOURS = 100_000


class MetricsQuery:
    def __init__(self, store: Store, scope: RunScope, settings: Settings, grain: Grain | None = None) -> None:
        self.store, self.scope, self.settings = store, scope, settings
        self.grain = grain or _grain_for(store, scope)
        self.rollups = [
            rollup for rollup in store.rollups(scope, self.grain) if rollup.counters.get(Signal.RUNS)
        ]
        groups = grouped(self.rollups, lambda rollup: (rollup.cohort.agent, rollup.cohort.env or ""))
        self.by_agent = [AgentMetrics(store, scope, self.grain, groups[who]) for who in sorted(groups)]

    @cached_property
    def _changes(self) -> list[tuple[list[Finding], list[Finding]]]:
        return [version_findings(metrics) for metrics in self.by_agent]

    def findings(self) -> list[Finding]:
        """Return all findings, the most important first."""
        changes = [finding for worse, _ in self._changes for finding in worse]
        patterns = [finding for find in PATTERNS for metrics in self.by_agent for finding in find(metrics)]
        return changes + self._alerts() + patterns

    def improvements(self) -> list[Finding]:
        return [finding for _, better in self._changes for finding in better]

    def losses(self, since: datetime | None) -> dict[str, int]:
        return ranked(summed([self.store.losses(since), noted_losses(self.settings.dir, since)]))

    def _alerts(self) -> list[Finding]:
        """Check the alerts over the range that was asked for, or else over the last `window_hours`."""
        scope, metrics, alerts = self.scope, self.by_agent, self.settings.alerts
        if not (scope.since or scope.until):
            window = timedelta(hours=min(alerts.window_hours, _LONGEST_WINDOW_HOURS))
            scope = structs.replace(scope, since=now() - window)
            metrics = (
                MetricsQuery(self.store, scope, self.settings).by_agent if has_run_thresholds(alerts) else []
            )
        found = [finding for some in metrics for finding in crossed(some, alerts)]
        return found + list(too_many_lost(self.losses(scope.since), alerts))


def _grain_for(store: Store, scope: RunScope) -> Grain:
    """Choose a grain that gives at most a few dozen periods between the first run and the last."""
    query = RunQuery(**structs.asdict(scope), limit=1)
    newest = store.runs(query)
    oldest = store.runs(structs.replace(query, after=f"{EPOCH.isoformat()}~"))
    span = newest[0].at - oldest[0].at if newest and oldest else timedelta(0)
    return "hour" if span <= timedelta(days=2) else "day" if span <= timedelta(days=45) else "month"
