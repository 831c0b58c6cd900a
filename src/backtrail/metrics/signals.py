"""The signals of some runs, from their summed tallies."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from backtrail.metrics.alerts import spans_lost
from backtrail.metrics.query import MetricsQuery
from backtrail.metrics.results import (
    Bar,
    Cost,
    Distribution,
    Histogram,
    Period,
    Rejections,
    Release,
    Retries,
    Signals,
    Storage,
    Timing,
    TurnTokens,
)
from backtrail.metrics.totals import Spread, Totals, grouped, percentiles, period_end, ranked, share
from backtrail.store.interface import Rollup
from backtrail.trace.buckets import ends_of
from backtrail.trace.counters import NANO, TURN_GROUPS, key
from backtrail.trace.records import BRAKES
from backtrail.trace.run_metrics import Cohort

_DEAREST = 0.05


def read_signals(survey: MetricsQuery) -> Signals:
    totals = Totals(traffic.totals.tally for traffic in survey.traffic)
    stops, rejections = totals.counts("stop"), _rejections(totals)
    windows = {model: int(size) for model, size in (both.split("\t") for both in totals.counts("window"))}
    return Signals(
        runs=totals["runs"],
        failed=totals["failed"],
        wrong=totals["wrong"],
        steps=_lengths(totals, "steps"),
        turns=_lengths(totals, "turns"),
        cost=_cost(totals),
        tokens={kind: totals.tally.get(f"tokens_{kind}") for kind in ("in", "cached", "out")},
        tokens_by_turn=_tokens_by_turn(totals, min(windows.values(), default=0)),
        context_windows=windows,
        stops=stops,
        forced_share=share(totals["forced"], totals["runs"]),
        brakes={stop: runs for stop, runs in stops.items() if stop in BRAKES},
        tool_calls=totals["tool_calls"],
        tool_errors=totals.counts("errored"),
        rejections=_rejected_by(rejections, lambda row: row.kind),
        rejections_by_tool=_rejected_by(rejections, lambda row: row.tool),
        rejection_rows=rejections,
        retries=totals.counts("retries"),
        retry_rows=_retries(totals),
        step_seconds=_timings(totals),
        argument_error_rate=totals.argument_error_rate,
        root_causes=totals.counts("cause"),
        root_causes_by_month=_causes_by_month(survey.cells, totals),
        storage=_storage(survey),
        findings=survey.findings(),
        improvements=survey.improvements(),
        agents=_runs_by(survey.cells, lambda cohort: cohort.agent),
        envs=_runs_by(survey.cells, lambda cohort: cohort.env),
        versions=_runs_by(survey.cells, lambda cohort: cohort.version),
        grain=survey.grain,
        periods=_periods(survey, totals),
        releases=_releases(survey),
    )


def _lengths(totals: Totals, unit: str) -> Histogram:
    spread = totals.spread(unit)
    bars = [Bar(length, length, spread[length], key(unit, length)) for length in sorted(spread)]
    total = sum(length * runs for length, runs in spread.items())
    return Histogram(**percentiles(spread), total=total, bars=bars)


def _cost(totals: Totals) -> Cost:
    spread, bands = totals.spread("cost"), totals.spread("cost_band")
    return Cost(
        **percentiles(spread),
        total=totals["nanodollars"] / NANO if spread else None,
        bars=[Bar(*ends_of(int(band)), bands[band], key("cost_band", band)) for band in sorted(bands)],
        top_share=_top_share(spread),
        unpriced_runs=totals["unpriced"],
    )


def _top_share(costs: Spread) -> float | None:
    left, spent = max(1, round(sum(costs.values()) * _DEAREST)), 0.0
    for cost in sorted(costs, reverse=True):
        taken = min(left, costs[cost])
        left, spent = left - taken, spent + taken * cost
    return share(spent, sum(cost * runs for cost, runs in costs.items()))


def _tokens_by_turn(totals: Totals, window: int) -> list[TurnTokens]:
    spreads = totals.spreads("context")
    last_turns = {first: following - 1 for first, following in pairwise(TURN_GROUPS)}
    rows = []
    for turn in sorted(map(int, spreads)):
        tokens = percentiles(spreads[str(turn)])
        filled = share(tokens["p95"], window)
        rows.append(
            TurnTokens(**tokens, first_turn=turn, last_turn=last_turns.get(turn), window_share=filled)
        )
    return rows


def _rejections(totals: Totals) -> list[Rejections]:
    rows = ((both.partition("\t"), calls) for both, calls in totals.counts("rejected").items())
    return [Rejections(kind, tool, calls, key("rejected", kind, tool)) for (kind, _, tool), calls in rows]


def _rejected_by(rows: Sequence[Rejections], label: Callable[[Rejections], str]) -> dict[str, int]:
    calls: Counter[str] = Counter()
    for row in rows:
        calls[label(row)] += row.calls
    return ranked(calls)


def _retries(totals: Totals) -> list[Retries]:
    return [
        Retries(
            name,
            retries,
            totals[key("retried", name)],
            totals[key("retry_nanodollars", name)] / NANO or None,
            totals[key("retry_ms", name)] / 1000 or None,
            key("retried", name),
        )
        for name, retries in totals.counts("retries").items()
    ]


def _timings(totals: Totals) -> dict[str, Timing]:
    """The slowest first."""
    timings = {
        name: Timing(**percentiles(times), kind="step") for name, times in totals.spreads("step").items()
    }
    for name, times in totals.spreads("tool").items():
        timings[f"{name} (tool)" if name in timings else name] = Timing(**percentiles(times), kind="tool")
    return dict(sorted(timings.items(), key=lambda item: (-(item[1].p95 or 0), item[0])))


def _among(cells: Sequence[Rollup], keys: set[str]) -> Totals:
    """Most of a cell is timings, which sums over time do without."""
    return Totals({name: cell.tally[name] for name in keys & cell.tally.keys()} for cell in cells)


def _causes_by_month(cells: Sequence[Rollup], totals: Totals) -> dict[str, dict[str, int]]:
    causes = {key("cause", cause) for cause in totals.counts("cause")}
    months = grouped(cells, lambda cell: f"{cell.start:%Y-%m}")
    return {month: found for month, some in months.items() if (found := _among(some, causes).counts("cause"))}


def _runs_by(cells: Sequence[Rollup], label: Callable[[Cohort], str | None]) -> dict[str, int]:
    groups = grouped(cells, lambda cell: label(cell.cohort))
    return ranked({name: sum(cell.tally["runs"] for cell in some) for name, some in groups.items() if name})


def _periods(survey: MetricsQuery, totals: Totals) -> list[Period]:
    wanted = {"runs", "failed", "wrong", "forced", "rejections", "tool_calls", "triaged_arguments"}
    for family in ("steps", "cost", "retries", "rejected"):
        wanted |= {key(family, label) for label in totals.counts(family)}
    periods = []
    for start, cells in grouped(survey.cells, lambda cell: cell.start).items():
        sums = _among(cells, wanted)
        period = Period(
            start=start,
            end=period_end(start, survey.grain),
            runs=sums["runs"],
            failed=sums["failed"],
            wrong=sums["wrong"],
            forced_share=share(sums["forced"], sums["runs"]),
            rejections=sums["rejections"],
            retries=sum(sums.counts("retries").values()),
            argument_error_rate=sums.argument_error_rate,
            steps=Distribution(**percentiles(sums.spread("steps"))),
            cost=Distribution(**percentiles(sums.spread("cost"))),
        )
        periods.append(period)
    return periods


def _releases(survey: MetricsQuery) -> list[Release]:
    releases = [
        Release(at, traffic.agent, traffic.env, change, str(change))
        for traffic in survey.traffic
        for at, change in traffic.history.changes()
    ]
    return sorted(releases, key=lambda release: (release.at, release.agent, release.label))


def _storage(survey: MetricsQuery) -> Storage:
    usage, losses = survey.store.usage(), survey.losses(survey.scope.since)
    return Storage(
        runs=usage.runs,
        runs_with_detail=usage.runs_with_detail,
        sample_rate=survey.settings.retention.sample_rate,
        kept_share=share(usage.runs_with_detail, usage.runs_with_detail + usage.runs_sampled_out),
        trace_bytes=usage.trace_bytes,
        vault_bytes=usage.vault_bytes,
        bytes_per_run=share(usage.trace_bytes + usage.vault_bytes, usage.runs),
        spans_lost=spans_lost(losses),
        losses=losses,
    )
