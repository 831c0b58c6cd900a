"""Derives the signals of some runs from their summed counters."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

from backtrail.metrics.alerts import spans_lost
from backtrail.metrics.query import MetricsQuery
from backtrail.metrics.results import (
    Bar,
    Cost,
    Count,
    Distribution,
    Histogram,
    Period,
    Rejections,
    Release,
    Retries,
    ScoreMean,
    Signals,
    Storage,
    Timing,
    TurnTokens,
)
from backtrail.metrics.totals import Spread, Totals, any_of, grouped, percentiles, ranked, share
from backtrail.store.interface import Rollup
from backtrail.store.periods import period_end
from backtrail.trace.buckets import ends_of
from backtrail.trace.counters import NANO, SCORE_UNITS, TURN_GROUPS, Signal
from backtrail.trace.records import BRAKES
from backtrail.trace.run_metrics import Cohort

_COSTLIEST = 0.05
_TOKENS = {"in": Signal.TOKENS_IN, "cached": Signal.TOKENS_CACHED, "out": Signal.TOKENS_OUT}
_BY_PERIOD = {
    *(Signal.RUNS, Signal.FAILED, Signal.WRONG, Signal.FORCED, Signal.STEPS, Signal.COST, Signal.RETRIES),
    *(Signal.TOOL_CALLS, Signal.REJECTIONS, Signal.REJECTED, Signal.TRIAGED_ARGUMENTS),
    *(Signal.SCORED, Signal.SCORE_SUM),
}


def read_signals(query: MetricsQuery) -> Signals:
    totals = Totals(metrics.totals.by_key for metrics in query.by_agent)
    stops, rejections = totals.counts(Signal.STOP), _rejections(totals)
    windows = {
        model: int(size)
        for model, size in (both.split("\t") for both in totals.counts(Signal.CONTEXT_WINDOW))
    }
    return Signals(
        runs=totals[Signal.RUNS],
        failed=totals[Signal.FAILED],
        wrong=totals[Signal.WRONG],
        steps=_lengths(totals, Signal.STEPS),
        turns=_lengths(totals, Signal.TURNS),
        cost=_cost(totals),
        tokens={kind: totals[signal] or None for kind, signal in _TOKENS.items()},
        tokens_by_turn=_tokens_by_turn(totals, min(windows.values(), default=0)),
        context_windows=windows,
        stops=stops,
        forced_share=share(totals[Signal.FORCED], totals[Signal.RUNS]),
        brakes={stop: runs for stop, runs in stops.items() if stop in BRAKES},
        tool_calls=totals[Signal.TOOL_CALLS],
        tool_errors=totals.counts(Signal.ERRORED),
        rejections=_rejected_by(rejections, lambda row: row.kind),
        rejections_by_tool=_rejected_by(rejections, lambda row: row.tool),
        rejection_rows=rejections,
        retries=totals.counts(Signal.RETRIES),
        retry_rows=_retries(totals),
        step_seconds=_timings(totals),
        argument_error_rate=totals.argument_error_rate,
        root_causes=totals.counts(Signal.CAUSE),
        root_causes_by_month=_causes_by_month(query.rollups, totals),
        counts=_listed_counts(totals),
        scores=_scores(totals),
        storage=_storage(query),
        findings=query.findings(),
        improvements=query.improvements(),
        agents=runs_by(query.rollups, lambda cohort: cohort.agent),
        envs=runs_by(query.rollups, lambda cohort: cohort.env),
        versions=runs_by(query.rollups, lambda cohort: cohort.version),
        grain=query.grain,
        periods=_periods(query, totals),
        releases=_releases(query),
    )


def _listed_counts(totals: Totals) -> list[Count]:
    """Return a row for each key of each signal that is declared with a caption."""
    rows = []
    for signal in Signal:
        for joined, count in totals.counts(signal).items() if signal.caption else ():
            labels = joined.split("\t") if signal.labels else []
            rows.append(Count(": ".join([signal.caption or "", *labels]), count, signal.key(*labels)))
    return rows


def _scores(totals: Totals) -> dict[str, ScoreMean]:
    return {
        name: ScoreMean(
            runs, totals.count(Signal.SCORE_SUM, name) / SCORE_UNITS / runs, Signal.SCORED.key(name)
        )
        for name, runs in totals.counts(Signal.SCORED).items()
    }


def _lengths(totals: Totals, unit: Signal) -> Histogram:
    spread = totals.spread(unit)
    bars = [Bar(length, length, spread[length], unit.key(length)) for length in sorted(spread)]
    total = sum(length * runs for length, runs in spread.items())
    return Histogram(**percentiles(spread), total=total, bars=bars)


def _cost(totals: Totals) -> Cost:
    spread, bands = totals.spread(Signal.COST), totals.spread(Signal.COST_BAND)
    return Cost(
        **percentiles(spread),
        total=totals[Signal.NANODOLLARS] / NANO if spread else None,
        bars=[Bar(*ends_of(int(band)), bands[band], Signal.COST_BAND.key(band)) for band in sorted(bands)],
        top_share=_top_share(spread),
        unpriced_runs=totals[Signal.UNPRICED],
    )


def _top_share(costs: Spread) -> float | None:
    left, spent = max(1, round(sum(costs.values()) * _COSTLIEST)), 0.0
    for cost in sorted(costs, reverse=True):
        taken = min(left, costs[cost])
        left, spent = left - taken, spent + taken * cost
    return share(spent, sum(cost * runs for cost, runs in costs.items()))


def _tokens_by_turn(totals: Totals, window: int) -> list[TurnTokens]:
    spreads = totals.spreads(Signal.CONTEXT_TOKENS)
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
    rows = ((both.partition("\t"), calls) for both, calls in totals.counts(Signal.REJECTED).items())
    return [Rejections(kind, tool, calls, Signal.REJECTED.key(kind, tool)) for (kind, _, tool), calls in rows]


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
            totals.count(Signal.WITH_RETRY, name),
            totals.count(Signal.RETRY_NANODOLLARS, name) / NANO or None,
            totals.count(Signal.RETRY_MS, name) / 1000 or None,
            Signal.WITH_RETRY.key(name),
        )
        for name, retries in totals.counts(Signal.RETRIES).items()
    ]


def _timings(totals: Totals) -> dict[str, Timing]:
    """Return the durations of each step and tool, the slowest first."""
    timings = {
        name: Timing(**percentiles(times), kind="step")
        for name, times in totals.spreads(Signal.STEP_SECONDS).items()
    }
    for name, times in totals.spreads(Signal.TOOL_SECONDS).items():
        timings[f"{name} (tool)" if name in timings else name] = Timing(**percentiles(times), kind="tool")
    return dict(sorted(timings.items(), key=lambda item: (-(item[1].p95 or 0), item[0])))


def _among(rollups: Sequence[Rollup], keys: set[str]) -> Totals:
    """Sum only these keys. Most of a rollup is timings, which the sums over time do not need."""
    return Totals(
        {name: rollup.counters[name] for name in keys & rollup.counters.keys()} for rollup in rollups
    )


def _causes_by_month(rollups: Sequence[Rollup], totals: Totals) -> dict[str, dict[str, int]]:
    causes = {Signal.CAUSE.key(cause) for cause in totals.counts(Signal.CAUSE)}
    months = grouped(rollups, lambda rollup: f"{rollup.start:%Y-%m}")
    return {
        month: found for month, some in months.items() if (found := _among(some, causes).counts(Signal.CAUSE))
    }


def runs_by(rollups: Sequence[Rollup], label: Callable[[Cohort], str | None]) -> dict[str, int]:
    groups = grouped(rollups, lambda rollup: label(rollup.cohort))
    return ranked(
        {
            name: sum(rollup.counters.get(Signal.RUNS, 0) for rollup in some)
            for name, some in groups.items()
            if name
        }
    )


def _periods(query: MetricsQuery, totals: Totals) -> list[Period]:
    wanted = {key for key in totals.by_key if key.partition("\t")[0] in _BY_PERIOD}
    periods = []
    for start, rollups in grouped(query.rollups, lambda rollup: rollup.start).items():
        sums = _among(rollups, wanted)
        period = Period(
            start=start,
            end=period_end(start, query.grain),
            runs=sums[Signal.RUNS],
            failed=sums[Signal.FAILED],
            wrong=sums[Signal.WRONG],
            forced_share=share(sums[Signal.FORCED], sums[Signal.RUNS]),
            rejections=sums[Signal.REJECTIONS],
            retries=sum(sums.counts(Signal.RETRIES).values()),
            retries_counted=any_of(map(Signal.WITH_RETRY.key, sums.counts(Signal.RETRIES))),
            argument_error_rate=sums.argument_error_rate,
            steps=Distribution(**percentiles(sums.spread(Signal.STEPS))),
            cost=Distribution(**percentiles(sums.spread(Signal.COST))),
            scores=_scores(sums),
        )
        periods.append(period)
    return periods


def _releases(query: MetricsQuery) -> list[Release]:
    releases = [
        Release(at, metrics.agent, metrics.env, change, str(change))
        for metrics in query.by_agent
        for at, change in metrics.history.changes()
    ]
    return sorted(releases, key=lambda release: (release.at, release.agent))


def _storage(query: MetricsQuery) -> Storage:
    usage, losses = query.store.usage(), query.losses(query.scope.since)
    return Storage(
        runs=usage.runs,
        runs_with_detail=usage.runs_with_detail,
        sample_rate=query.settings.retention.sample_rate,
        kept_share=share(usage.runs_with_detail, usage.runs_with_detail + usage.runs_sampled_out),
        trace_bytes=usage.trace_bytes,
        vault_bytes=usage.vault_bytes,
        bytes_per_run=share(usage.trace_bytes + usage.vault_bytes, usage.runs),
        spans_lost=spans_lost(losses),
        losses=losses,
    )
