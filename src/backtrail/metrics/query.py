"""One reading of the store's cells, which signals and findings share."""

from datetime import datetime, timedelta
from functools import cached_property

from msgspec import structs

from backtrail.metrics.alerts import crossed, too_many_lost, watches_traffic
from backtrail.metrics.findings import PATTERNS, AgentMetrics, version_findings
from backtrail.metrics.results import Finding
from backtrail.metrics.totals import grouped, ranked, summed
from backtrail.settings import Settings
from backtrail.store.interface import Grain, RunQuery, RunScope, Store
from backtrail.store.loss_files import noted_losses
from backtrail.trace.counters import Signal
from backtrail.trace.times import EPOCH, now

_LONGEST_WINDOW_HOURS = 100_000


class MetricsQuery:
    def __init__(self, store: Store, scope: RunScope, settings: Settings, grain: Grain | None = None) -> None:
        self.store, self.scope, self.settings = store, scope, settings
        self.grain = grain or _grain_for(store, scope)
        self.cells = [cell for cell in store.rollups(scope, self.grain) if cell.tally.get(Signal.RUNS)]
        groups = grouped(self.cells, lambda cell: (cell.cohort.agent, cell.cohort.env or ""))
        self.traffic = [AgentMetrics(store, scope, self.grain, groups[who]) for who in sorted(groups)]

    @cached_property
    def _changes(self) -> list[tuple[list[Finding], list[Finding]]]:
        return [version_findings(traffic) for traffic in self.traffic]

    def findings(self) -> list[Finding]:
        """The most telling first."""
        changes = [finding for worse, _ in self._changes for finding in worse]
        patterns = [finding for find in PATTERNS for traffic in self.traffic for finding in find(traffic)]
        return changes + self._alerts() + patterns

    def improvements(self) -> list[Finding]:
        return [finding for _, better in self._changes for finding in better]

    def losses(self, since: datetime | None) -> dict[str, int]:
        return ranked(summed([self.store.losses(since), noted_losses(self.settings.dir, since)]))

    def _alerts(self) -> list[Finding]:
        """Over the range that was asked for, else over the last `window_hours`."""
        scope, traffic, alerts = self.scope, self.traffic, self.settings.alerts
        if not (scope.since or scope.until):
            window = timedelta(hours=min(alerts.window_hours, _LONGEST_WINDOW_HOURS))
            scope = structs.replace(scope, since=now() - window)
            traffic = (
                MetricsQuery(self.store, scope, self.settings).traffic if watches_traffic(alerts) else []
            )
        found = [finding for some in traffic for finding in crossed(some, alerts)]
        return found + list(too_many_lost(self.losses(scope.since), alerts))


def _grain_for(store: Store, scope: RunScope) -> Grain:
    """As fine as gives a few dozen periods between the first run and the last."""
    query = RunQuery(**structs.asdict(scope), limit=1)
    newest = store.runs(query)
    oldest = store.runs(structs.replace(query, after=f"{EPOCH.isoformat()}~"))
    span = newest[0].at - oldest[0].at if newest and oldest else timedelta(0)
    return "hour" if span <= timedelta(days=2) else "day" if span <= timedelta(days=45) else "month"
