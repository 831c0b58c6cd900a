"""Takes scores and reports of wrong answers."""

import threading

from msgspec import structs

from backtrail.api.known_values import known_to
from backtrail.api.registry import operation
from backtrail.api.runs import find_run
from backtrail.errors import BacktrailError, TooLarge
from backtrail.sdk.feedback import new_report, new_score, whole_id
from backtrail.trace.records import Feedback
from backtrail.trace.times import now
from backtrail.workspace import Workspace

MOST_BY_LINK = 20

editing = threading.Lock()  # a report is replaced whole, so one edit must not undo another


class Report(Feedback, kw_only=True):
    """Feedback, with what a list shows of its run. The run may not have arrived."""

    name: str | None
    agent: str | None
    question: str | None
    seconds_to_cause: float | None


def is_open(report: Feedback) -> bool:
    return report.verdict == "wrong" and report.triaged_at is None


def seconds_to_cause(report: Feedback) -> float | None:
    """Return the time from opening a report to its triage, or None if it was triaged unopened."""
    return (
        (report.triaged_at - report.opened_at).total_seconds()
        if report.triaged_at and report.opened_at
        else None
    )


@operation(changes=True)
def add_feedback(
    workspace: Workspace, run: str, verdict: str = "wrong", comment: str | None = None
) -> Report:
    """Report a run. A whole id needs no stored run, since feedback may arrive first."""
    report = new_report(run_id_of(workspace, run), verdict, comment)
    return with_run(workspace, workspace.pipeline.write_feedback(report))


@operation("writer", "reader", changes=True)
def add_score(workspace: Workspace, run: str, name: str, value: float, of: float | None = None) -> None:
    """Score the run with this whole id, before or after it arrives. A later score of the name replaces it."""
    if not (run_id := whole_id(run)):
        raise BacktrailError("A score needs a run's whole id, as `backtrail.run_id()` gives it.")
    workspace.pipeline.write_feedback(new_score(run_id, name, value, of))


def add_by_link(workspace: Workspace, run: str, verdict: str, comment: str | None) -> None:
    """Add a report from a link. A repeat adds nothing, and a comment joins the press before it."""
    report = new_report(run, verdict, comment)
    masked = report.comment and workspace.masker.text(report.comment, known_to(workspace, run))[0]
    with editing:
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


@operation(changes=True)
def open_reports(workspace: Workspace, run: str) -> list[Feedback]:
    """Return a run's reports. The first look at one starts the clock that triage stops."""
    run_id = run_id_of(workspace, run)
    with editing:
        return [
            workspace.pipeline.write_feedback(structs.replace(report, opened_at=now()))
            if is_open(report) and not report.opened_at
            else report
            for report in workspace.store.feedback(run_id)
        ]


def run_id_of(workspace: Workspace, run: str) -> str:
    return whole_id(run) or find_run(workspace, run).summary.id


def with_run(workspace: Workspace, report: Feedback) -> Report:
    found = workspace.store.run(report.run)
    run = found.summary if found else None
    return Report(
        **structs.asdict(report),
        name=run.name if run else None,
        agent=run.agent if run else None,
        question=run.question if run else None,
        seconds_to_cause=seconds_to_cause(report),
    )
