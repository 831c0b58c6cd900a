"""Triage: naming the cause of a run's reports, and what is to be done about it."""

import hashlib
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from backtrail.api.audit import who
from backtrail.api.explanations import explanation
from backtrail.api.feedback import editing, is_open, run_id_of
from backtrail.api.registry import operation
from backtrail.api.runs import RunView, find_span, show
from backtrail.errors import BacktrailError, Conflict, NotFound
from backtrail.sdk.feedback import new_report
from backtrail.trace.records import Feedback
from backtrail.trace.times import now
from backtrail.workspace import Workspace

CAUSES = ("tool_argument", "missing_data", "model", "user_expectation")
ACTIONS = ("tool_fix", "prompt", "eval_case", "none")
USUAL_ACTIONS = {"tool_argument": "tool_fix", "missing_data": "tool_fix", "model": "prompt"}
NOT_RECORDED = "run_not_recorded"
LONGEST_CAUSE = 60


class Proposal(NamedTuple):
    cause: str
    span: str | None  # None if it is in another run of the session
    reason: str


def proposals(workspace: Workspace, view: RunView) -> list[Proposal]:
    """Return the causes to propose: the judge's, if it has explained the run, and then the rules'."""
    explained = explanation(workspace, view.run.id)
    return [
        Proposal(each.cause, each.span if each.run == view.run.id else None, each.reason)
        for each in (explained.suspects if explained else ())
    ] + _of_rules(view)


def _of_rules(view: RunView) -> list[Proposal]:
    """Return the causes that have evidence. Evidence that ranks below a guess is too weak to propose."""
    return [
        Proposal(each.cause or "", each.span if each.run == view.run.id else None, each.reason)
        for each in takewhile(lambda each: each.cause, view.suspects)
    ]


def latest_triage(reports: Sequence[Feedback]) -> Feedback | None:
    triaged = [(report.triaged_at, report) for report in reports if report.triaged_at]
    return max(triaged, key=lambda pair: pair[0])[1] if triaged else None


def revision(reports: Sequence[Feedback]) -> str:
    """Return a token for the reports that someone has seen, and for how they were triaged then."""
    wrong = [report for report in reports if report.verdict == "wrong"]
    return " ".join([_triage_hash(wrong), *(report.id for report in wrong)])


@operation(changes=True)
def triage(
    workspace: Workspace,
    run: str,
    cause: str | None = None,
    action: str | None = None,
    span: str | None = None,
    report: bool = False,
    seen: str | None = None,
) -> list[Feedback]:
    """Name the cause of a run's open reports. With none open, correct the earlier triage.

    What is left out stays as it was triaged before, or else is what the suspects propose. An empty `span`
    names none. With `report`, a run that nobody has reported is marked wrong. `seen` is the `revision` that
    the caller read: reports that came since stay open, and a triage that was saved since is not overwritten.
    """
    if action is not None and (action := _as_identifier(action)) not in ACTIONS:
        raise BacktrailError(f"{action!r} is not an action. Choose one of: {', '.join(ACTIONS)}.")
    run_id = run_id_of(workspace, run)
    view = show(workspace, run_id) if workspace.store.run(run_id) else None
    cause = _known_spelling(workspace, cause) if cause and cause.strip() else None
    if span:
        span = find_span(view.spans if view else [], span).id
    with editing:
        wrong = [each for each in workspace.store.feedback(run_id) if each.verdict == "wrong"]
        if not (wrong or report):
            raise NotFound(f"Nobody has reported this run. `backtrail feedback add {run_id} --wrong` does.")
        earlier = latest_triage(wrong)
        if seen is not None:
            wrong = _seen_reports(wrong, seen)
        cause, proposed = _cause_and_span(cause, earlier, proposals(workspace, view) if view else None)
        changes = {
            "cause": cause,
            "span": (proposed if span is None else span) or None,
            "action": action or (earlier and earlier.action) or "none",
            "triaged_by": who(),
        }
        return [
            workspace.pipeline.write_feedback(
                structs.replace(each, triaged_at=each.triaged_at or now(), **changes)
            )
            for each in list(filter(is_open, wrong)) or wrong or [new_report(run_id, "wrong", None)]
        ]


def _triage_hash(reports: Sequence[Feedback]) -> str:
    state = sorted(repr((each.id, each.cause, each.span, each.action)) for each in reports if each.triaged_at)
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]


def _seen_reports(reports: list[Feedback], seen: str) -> list[Feedback]:
    state, *ids = seen.split(" ")
    if state != _triage_hash(reports) and (theirs := latest_triage(reports)):
        raise Conflict(
            f"{theirs.triaged_by or 'Someone'} triaged this run as {theirs.cause} while you were reading it. "
            "Nothing was changed. Save again to replace that."
        )
    return [each for each in reports if each.id in ids]


def _cause_and_span(
    cause: str | None, earlier: Feedback | None, proposed: list[Proposal] | None
) -> tuple[str, str | None]:
    if earlier and earlier.cause and cause in (None, earlier.cause):
        return earlier.cause, earlier.span
    if proposed is None:
        return cause or NOT_RECORDED, None
    if not (cause := cause or next((each.cause for each in proposed), None)):
        raise BacktrailError(f"No suspect proposes a cause. Name one: {', '.join(CAUSES)}, or your own.")
    span = next((each.span for each in proposed if each.cause == cause), None)
    return cause, (earlier and earlier.span) or span


def _known_spelling(workspace: Workspace, given: str) -> str:
    """Return a cause as it was first written, so that another letter case does not make a new one."""
    cause = " ".join(given.split())
    if len(cause) > LONGEST_CAUSE:
        raise BacktrailError(f"A cause is a label of at most {LONGEST_CAUSE} characters. Shorten it.")
    if _as_identifier(cause) in CAUSES:
        return _as_identifier(cause)
    used = (report.cause for report in workspace.store.feedback() if report.cause)
    return next((each for each in used if each.casefold() == cause.casefold()), cause)


def _as_identifier(word: str) -> str:
    return re.sub("[ -]", "_", word.strip().lower())
