"""Reports of wrong answers: taking them, listing them, and naming their causes."""

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from msgspec import Struct, structs

from backtrail.api.registry import operation
from backtrail.api.runs import find_run, find_span, show
from backtrail.diagnosis.suspects import Suspect
from backtrail.errors import BacktrailError, NotFound, TooLarge
from backtrail.privacy.known_values import KnownValues
from backtrail.sdk.feedback import new_report, whole_id
from backtrail.trace.records import Feedback
from backtrail.trace.times import now
from backtrail.workspace import Workspace

CAUSES = ("tool_argument", "missing_data", "model", "user_expectation")
ACTIONS = ("tool_fix", "prompt", "eval_case", "none")
USUAL_ACTIONS = {"tool_argument": "tool_fix", "missing_data": "tool_fix", "model": "prompt"}
LONGEST_CAUSE = 60
MOST_BY_LINK = 20

_editing = threading.Lock()  # a report is replaced whole, so one edit must not undo another


class Report(Feedback, kw_only=True):
    """Feedback, with what a list shows of its run. The run may not have arrived."""

    name: str | None
    agent: str | None
    question: str | None
    seconds_to_cause: float | None


class Month(Struct):
    month: str  # 2026-09, by when the reports were made
    wrong: int
    right: int
    open: int
    causes: dict[str, int]
    actions: dict[str, int]
    median_seconds_to_cause: float | None


class Inbox(Struct):
    open: list[Report]  # oldest first
    closed: list[Report]  # triaged or right, newest first
    open_count: int
    closed_count: int
    median_seconds_to_cause: float | None
    months: list[Month]  # newest first


def is_open(report: Feedback) -> bool:
    return report.verdict == "wrong" and report.triaged_at is None


def seconds_to_cause(report: Feedback) -> float | None:
    """From opening the report to naming its cause. Unknown for one that was triaged unopened."""
    return (
        (report.triaged_at - report.opened_at).total_seconds()
        if report.triaged_at and report.opened_at
        else None
    )


@operation(changes=True)
def add_feedback(
    workspace: Workspace, run: str, verdict: str = "wrong", comment: str | None = None
) -> Report:
    """A whole id needs no stored run: feedback may arrive first."""
    report = new_report(_run_id(workspace, run), verdict, comment)
    return _listed(workspace, workspace.pipeline.write_feedback(report))


def add_by_link(workspace: Workspace, run: str, verdict: str, comment: str | None) -> None:
    """Sending the same twice is one report, and a comment sent after the press joins it."""
    report = new_report(run, verdict, comment)
    masked = report.comment and workspace.masker.text(report.comment, KnownValues())[0]
    with _editing:
        alike = [old for old in workspace.store.feedback(run) if old.verdict == report.verdict]
        waiting = [old for old in alike if not old.triaged_at]
        if any(masked in (None, old.comment) for old in waiting):
            return
        if silent := next((old for old in waiting if not old.comment), None):
            report = structs.replace(silent, comment=report.comment)
        elif len(alike) >= MOST_BY_LINK:
            raise TooLarge(
                f"This answer has {MOST_BY_LINK} reports already, which is as many as a link may add."
            )
        workspace.pipeline.write_feedback(report)


@operation()
def inbox(workspace: Workspace, limit: int = 50, skip: int = 0) -> Inbox:
    """Reports, and their causes and actions by month. `limit` (0 is all) and `skip` apply to each list."""
    if min(limit, skip) < 0:
        raise BacktrailError("Neither `limit` nor `skip` can be negative. A limit of 0 lists all reports.")
    reports = workspace.store.feedback()
    waiting = [report for report in reports if is_open(report)]
    closed = [report for report in reversed(reports) if not is_open(report)]
    page = slice(skip, skip + limit if limit else None)
    return Inbox(
        open=[_listed(workspace, report) for report in waiting[page]],
        closed=[_listed(workspace, report) for report in closed[page]],
        open_count=len(waiting),
        closed_count=len(closed),
        median_seconds_to_cause=_median_seconds(reports),
        months=_months(reports),
    )


@operation(changes=True)
def open_reports(workspace: Workspace, run: str) -> list[Feedback]:
    """A run's reports. The first look at one starts the clock that triage stops."""
    run_id = _run_id(workspace, run)
    with _editing:
        return [
            workspace.pipeline.write_feedback(structs.replace(report, opened_at=now()))
            if is_open(report) and not report.opened_at
            else report
            for report in workspace.store.feedback(run_id)
        ]


@operation(changes=True)
def triage(
    workspace: Workspace,
    run: str,
    cause: str | None = None,
    action: str = "none",
    span: str | None = None,
    report: bool = False,
) -> list[Feedback]:
    """Names the cause of a run's open reports; with none open, corrects the earlier triage.

    A cause or span left out is the one that the suspects propose. An empty `span` names none.
    With `report`, a run that nobody has reported is marked wrong by this.
    """
    if (chosen_action := _spelt(action)) not in ACTIONS:
        raise BacktrailError(f"{action!r} is no action. They are: {', '.join(ACTIONS)}.")
    run_id = _run_id(workspace, run)
    view = show(workspace, run_id) if workspace.store.run(run_id) else None
    cause, proposed = _cause_and_span(cause, view.suspects if view else [])
    if span is None:
        span = proposed
    elif span:
        span = find_span(view.spans if view else [], span).id
    with _editing:
        wrong = [each for each in workspace.store.feedback(run_id) if each.verdict == "wrong"]
        if not (wrong or report):
            raise NotFound(f"Nobody has reported this run. `backtrail feedback add {run_id} --wrong` does.")
        return [
            workspace.pipeline.write_feedback(
                structs.replace(
                    each,
                    triaged_at=each.triaged_at or now(),
                    cause=cause,
                    action=chosen_action,
                    span=span or None,
                )
            )
            for each in list(filter(is_open, wrong)) or wrong or [new_report(run_id, "wrong", None)]
        ]


def _cause_and_span(given: str | None, suspects: Sequence[Suspect]) -> tuple[str, str | None]:
    cause = " ".join((given or "").split()) or next((suspect.cause for suspect in suspects), "")
    if not cause:
        raise BacktrailError(f"No suspect proposes a cause. Name one: {', '.join(CAUSES)}, or your own.")
    if len(cause) > LONGEST_CAUSE:
        raise BacktrailError(f"A cause is a label of at most {LONGEST_CAUSE} characters. Shorten it.")
    cause = _spelt(cause) if _spelt(cause) in CAUSES else cause
    return cause, next((suspect.span for suspect in suspects if suspect.cause == cause), None)


def _spelt(word: str) -> str:
    return re.sub("[ -]", "_", word.strip().lower())


def _run_id(workspace: Workspace, run: str) -> str:
    return whole_id(run) or find_run(workspace, run).summary.id


def _listed(workspace: Workspace, report: Feedback) -> Report:
    found = workspace.store.run(report.run)
    run = found.summary if found else None
    return Report(
        **structs.asdict(report),
        name=run.name if run else None,
        agent=run.agent if run else None,
        question=run.question if run else None,
        seconds_to_cause=seconds_to_cause(report),
    )


def _median_seconds(reports: Sequence[Feedback]) -> float | None:
    times = [time for time in map(seconds_to_cause, reports) if time is not None]
    return median(times) if times else None


def _months(reports: Sequence[Feedback]) -> list[Month]:
    by_month: defaultdict[tuple[int, int], list[Feedback]] = defaultdict(list)
    for report in reversed(reports):
        by_month[report.at.year, report.at.month].append(report)
    return [
        Month(
            month=f"{year}-{month:02}",
            wrong=sum(report.verdict == "wrong" for report in some),
            right=sum(report.verdict == "right" for report in some),
            open=sum(map(is_open, some)),
            causes=dict(Counter(report.cause for report in some if report.cause).most_common()),
            actions=dict(Counter(report.action for report in some if report.action).most_common()),
            median_seconds_to_cause=_median_seconds(some),
        )
        for (year, month), some in by_month.items()
    ]
