"""Lays out the bars of charts. Lengths are percentages, so the same SVG fits any width."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from backtrail.metrics.results import Bar, Histogram, Period, Release, Signals
from backtrail.metrics.totals import WITH_ARGUMENT_ERROR
from backtrail.render.formatting import counted, dollars, number, percent
from backtrail.server.pages.rendering import url
from backtrail.store.periods import floor
from backtrail.trace.counters import Signal
from backtrail.trace.times import parse_time

Wording = Callable[[float | None], str]
_FEWEST_SLOTS = 10
_TIME_FORMATS = {"hour": "%b %d %H:%M", "day": "%b %d", "month": "%b %Y"}


class ChartColumn(NamedTuple):
    left: float
    width: float
    height: float
    inner: float  # the height of a part of it, such as the failed among all runs
    label: str
    href: str


class Chart(NamedTuple):
    title: str
    note: str  # beside the title, or in place of columns
    top: str = ""  # the value at its full height
    ticks: Sequence[tuple[float, str]] = ()
    columns: Sequence[ChartColumn] = ()
    part: str | None = None  # what the inner columns are
    markers: Sequence[float] = ()  # where versions changed
    tone: str = "plain"


class Series(NamedTuple):
    title: str
    value: Callable[[Period], float | None]
    wording: Wording
    counted: Callable[[Period], str | None] = lambda _: None  # lists the runs behind a bar
    tone: str = "warn"
    part: tuple[str, Callable[[Period], float | None]] | None = None


_SERIES = (
    Series(
        "Runs",
        lambda period: period.runs,
        number,
        tone="failing",
        part=("failed", lambda period: period.failed),
    ),
    Series("Forced stops", lambda period: period.forced_share, percent, lambda _: Signal.FORCED),
    Series("Reported wrong", lambda period: period.wrong, number, lambda _: Signal.WRONG),
    Series(
        "Steps, p95",
        lambda period: period.steps.p95,
        number,
        tone="plain",
        part=("median", lambda period: period.steps.p50),
    ),
    Series(
        "Cost of a run, p95",
        lambda period: period.cost.p95,
        dollars,
        tone="plain",
        part=("median", lambda period: period.cost.p50),
    ),
    Series("Rejected calls", lambda period: period.rejections, number, lambda _: Signal.WITH_REJECTION),
    Series("Retries", lambda period: period.retries, number, lambda period: period.retries_counted),
    Series(
        "Argument error rate",
        lambda period: period.argument_error_rate,
        percent,
        lambda _: WITH_ARGUMENT_ERROR,
    ),
)


def releases_by_period(signals: Signals) -> dict[datetime, list[Release]]:
    releases: defaultdict[datetime, list[Release]] = defaultdict(list)
    for release in signals.releases:
        releases[floor(release.at, signals.grain)].append(release)
    return releases


def time_charts(signals: Signals, filters: Mapping[str, str]) -> list[Chart]:
    """Return a chart of each series. A bar's link keeps the page's `filters`."""
    timeline = _Timeline(signals, filters)
    return [timeline.chart(series) for series in _SERIES]


def histograms(signals: Signals, filters: Mapping[str, str]) -> list[Chart]:
    return [
        _histogram("Steps of a run", signals.steps, number, filters),
        _histogram("Turns of a run", signals.turns, number, filters),
        _histogram("Cost of a run", signals.cost, dollars, filters),
    ]


class _Timeline:
    def __init__(self, signals: Signals, filters: Mapping[str, str]) -> None:
        self._periods, self._filters = signals.periods, filters
        self._format = _TIME_FORMATS[signals.grain]
        first, last = self._periods[0], self._periods[-1]
        self._length = max(last.end - first.start, (first.end - first.start) * _FEWEST_SLOTS)
        self._start = last.end - self._length
        self._markers = [self._across(some[0].at) for some in releases_by_period(signals).values()]

    def chart(self, series: Series) -> Chart:
        top = _round_up(max(series.value(period) or 0 for period in self._periods))
        columns = [self._column(series, period, top) for period in self._periods if series.value(period)]
        known = any(series.value(period) is not None for period in self._periods)
        if not columns:
            return Chart(series.title, "none" if known else "unknown")
        ticks = [(0, f"{self._start:{self._format}}"), (100, f"{self._periods[-1].start:{self._format}}")]
        part = series.part[0] if series.part else None
        return Chart(series.title, "", series.wording(top), ticks, columns, part, self._markers, series.tone)

    def _column(self, series: Series, period: Period, top: float) -> ChartColumn:
        value, part = series.value(period) or 0, series.part and series.part[1](period)
        label = f"{period.start:{self._format}}: {series.wording(value)}"
        if series.part:
            label += f", {series.part[0]} {series.wording(part)}"
        since, until = (f"{time:%Y-%m-%dT%H:%M}" for time in (period.start, period.end))
        # The range may begin or end within its outer periods.
        edges = {"since": since, "until": until}
        for name, outer in (("since", self._periods[0]), ("until", self._periods[-1])):
            if period is outer and name in self._filters:
                edges[name] = _narrower(name, edges[name], self._filters[name])
        left = self._across(period.start)
        href = url("/", self._filters, **edges, counted=series.counted(period))
        return ChartColumn(
            left, self._across(period.end) - left, 100 * value / top, 100 * (part or 0) / top, label, href
        )

    def _across(self, time: datetime) -> float:
        return 100 * ((time - self._start) / self._length)


def _narrower(bound: str, of_period: str, of_page: str) -> str:
    """Return the tighter of two bounds: the first period with runs may begin long after the range does."""
    return (max if bound == "since" else min)(of_period, of_page, key=parse_time)


def _histogram(title: str, spread: Histogram, wording: Wording, filters: Mapping[str, str]) -> Chart:
    bars = spread.bars
    if not bars:
        return Chart(title, "unknown")
    top, slots = _round_up(max(bar.runs for bar in bars)), _slots(bars)
    count = max(slots[-1] + 1, _FEWEST_SLOTS)
    columns = [
        ChartColumn(
            100 * slot / count,
            100 / count,
            100 * bar.runs / top,
            0,
            f"{' to '.join(dict.fromkeys(map(wording, (bar.low, bar.high))))}: {counted(bar.runs, 'run')}",
            url("/", filters, counted=bar.counted),
        )
        for slot, bar in zip(slots, bars, strict=True)
    ]
    note = f"median {wording(spread.p50)} · p95 {wording(spread.p95)} · max {wording(spread.max)}"
    ticks: list[tuple[float, str]] = []
    for column, bar in zip(columns, bars, strict=True):
        middle, label = column.left + column.width / 2, wording(bar.low)
        if not ticks or middle - ticks[-1][0] >= 4 + 2.5 * len(label):  # else the labels would touch
            ticks.append((middle, label))
    return Chart(title, note, counted(round(top), "run"), ticks, columns)


def _slots(bars: Sequence[Bar]) -> list[int]:
    """Place the bars. Values that no run had leave only a short gap, so an outlier squeezes nothing."""
    slots = [0]
    for before, bar in pairwise(bars):
        skipped = bar.low - before.low - 1 if bar.low == bar.high else bar.low > before.high * 1.001
        slots.append(slots[-1] + 1 + int(min(max(skipped, 0), 3)))
    return slots


def _round_up(value: float) -> float:
    if value <= 0:
        return 1
    unit: float = 10 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * unit >= value * 0.999999)
