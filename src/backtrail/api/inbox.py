"""Lists the reports of wrong and right answers, with their causes and actions by month."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from msgspec import Struct

from backtrail.api.feedback import Report, is_open, seconds_to_cause, with_run
from backtrail.api.paging import page_of
from backtrail.api.registry import operation
from backtrail.metrics.totals import Totals, grouped, ranked
from backtrail.store.query import RunScope
from backtrail.trace.counters import Signal
from backtrail.trace.records import Feedback
from backtrail.workspace import Workspace


class Month(Struct):
    month: str  # 2026-09, by when the reports were made
    wrong: int
    right: int
    open: int
    causes: dict[str, int]  # runs that started in this month, as in the signals
    actions: dict[str, int]  # runs
    median_seconds_to_cause: float | None


class Inbox(Struct):
    open: list[Report]  # oldest first
    closed: list[Report]  # triaged or right, newest first
    open_count: int
    closed_count: int
    median_seconds_to_cause: float | None
    months: list[Month]  # newest first


@operation()
def inbox(workspace: Workspace, limit: int = 50, skip: int = 0) -> Inbox:
    """List reports, and causes and actions by month. `limit` (0 is all) and `skip` apply to each list."""
    page = page_of("reports", limit, skip)
    reports = workspace.store.feedback()
    waiting = [report for report in reports if is_open(report)]
    closed = [report for report in reversed(reports) if not is_open(report)]
    return Inbox(
        open=[with_run(workspace, report) for report in waiting[page]],
        closed=[with_run(workspace, report) for report in closed[page]],
        open_count=len(waiting),
        closed_count=len(closed),
        median_seconds_to_cause=_median_seconds(reports),
        months=_months(workspace, reports),
    )


def _median_seconds(reports: Sequence[Feedback]) -> float | None:
    times = [time for time in map(seconds_to_cause, reports) if time is not None]
    return median(times) if times else None


def _months(workspace: Workspace, reports: Sequence[Feedback]) -> list[Month]:
    made: defaultdict[str, list[Feedback]] = defaultdict(list)
    for report in reports:
        made[f"{report.at:%Y-%m}"].append(report)
    causes = _causes_by_month(workspace) if any(report.cause for report in reports) else {}
    return [
        _month(month, made[month], causes.get(month, {})) for month in sorted({*made, *causes}, reverse=True)
    ]


def _month(month: str, reports: Sequence[Feedback], causes: dict[str, int]) -> Month:
    acted_on = {(report.run, report.action) for report in reports if report.action}
    return Month(
        month=month,
        wrong=sum(report.verdict == "wrong" for report in reports),
        right=sum(report.verdict == "right" for report in reports),
        open=sum(map(is_open, reports)),
        causes=causes,
        actions=ranked(Counter(action for _, action in acted_on)),
        median_seconds_to_cause=_median_seconds(reports),
    )


def _causes_by_month(workspace: Workspace) -> dict[str, dict[str, int]]:
    """Count the runs of each cause, whatever its letter case."""
    spellings: dict[str, str] = {}
    months: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for month, rollups in grouped(
        workspace.store.rollups(RunScope(), "month"), lambda each: each.start
    ).items():
        for cause, runs in Totals(each.counters for each in rollups).counts(Signal.CAUSE).items():
            months[f"{month:%Y-%m}"][spellings.setdefault(cause.casefold(), cause)] += runs
    return {month: ranked(causes) for month, causes in months.items()}
