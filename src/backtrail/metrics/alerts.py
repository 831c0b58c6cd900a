"""Checks the thresholds of `[alerts]`."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from backtrail.metrics.findings import AgentMetrics
from backtrail.metrics.results import Finding
from backtrail.metrics.totals import WITH_ARGUMENT_ERROR, Totals, percentiles, share
from backtrail.render.formatting import counted, dollars, number, percent
from backtrail.settings import Alerts
from backtrail.trace.counters import Signal


class Gauge(NamedTuple):
    name: str
    read: Callable[[Totals], float | None]
    worded: Callable[[float], str]
    counted: Callable[[Totals], str]


def _highest(family: Signal) -> Callable[[Totals], str]:
    return lambda totals: family.key(max(map(int, totals.counts(family))))


GAUGES = {
    "forced_share": Gauge(
        "the share of forced stops",
        lambda t: share(t[Signal.FORCED], t[Signal.RUNS]),
        percent,
        lambda _: Signal.FORCED.key(),
    ),
    "failed_share": Gauge(
        "the share of failed runs",
        lambda t: share(t[Signal.FAILED], t[Signal.RUNS]),
        percent,
        lambda _: Signal.FAILED.key(),
    ),
    "argument_error_rate": Gauge(
        "the rate of argument errors", lambda t: t.argument_error_rate, percent, lambda _: WITH_ARGUMENT_ERROR
    ),
    "cost_p90": Gauge(
        "p90 cost",
        lambda t: percentiles(t.spread(Signal.COST)).get("p90"),
        dollars,
        _highest(Signal.COST_BAND),
    ),
    "steps_p95": Gauge(
        "p95 of steps",
        lambda t: percentiles(t.spread(Signal.STEPS)).get("p95"),
        number,
        _highest(Signal.STEPS),
    ),
}


def has_run_thresholds(alerts: Alerts) -> bool:
    return any(getattr(alerts, setting) is not None for setting in GAUGES)


def crossed(metrics: AgentMetrics, alerts: Alerts) -> Iterator[Finding]:
    for setting, gauge in GAUGES.items():
        limit, value = getattr(alerts, setting), gauge.read(metrics.totals)
        if limit is not None and value is not None and value > limit:
            text = (
                f"{gauge.name} is {gauge.worded(value)} over {counted(metrics.totals[Signal.RUNS], 'run')}, "
                f"above the alert at {gauge.worded(limit)}"
            )
            yield metrics.finding("alert", text, gauge.counted(metrics.totals), setting)


def spans_lost(losses: Mapping[str, int]) -> int:
    return sum(count for reason, count in losses.items() if reason.startswith("span"))


def too_many_lost(losses: Mapping[str, int], alerts: Alerts) -> Iterator[Finding]:
    if alerts.spans_lost is not None and (lost := spans_lost(losses)) > alerts.spans_lost:
        text = f"Lost {counted(lost, 'span')}, above the alert at {number(alerts.spans_lost)}."
        yield Finding(key="alert:spans_lost", kind="alert", agent=None, env=None, text=text)
