"""Stores and reads the judge's explanation of a run."""

from datetime import datetime

from msgspec import Struct

from backtrail.api.registry import operation
from backtrail.trace.records import Assessment, Feedback
from backtrail.trace.times import now
from backtrail.workspace import Workspace

MOST_SUSPECTS = 3


class ExplainedSuspect(Struct, kw_only=True):
    run: str  # an earlier run of the session may be at fault
    span: str
    turn: int | None
    cause: str
    reason: str
    quote: str


class Explanation(Struct, kw_only=True):
    suspects: list[ExplainedSuspect]
    model: str
    cost: float | None
    note: str | None = None  # what the judge could not read, and what was dropped
    complaint_hash: str | None = None
    at: datetime | None = None


@operation(changes=True)
def keep_explanation(workspace: Workspace, run: str, explanation: Explanation) -> None:
    """Store an explanation in place of the run's earlier one.

    It is kept as feedback, so it is masked, forgotten and deleted as a comment is.
    """
    at = now()
    about = Assessment(
        "0", definition=explanation.complaint_hash, model=explanation.model, cost=explanation.cost
    )
    records = [
        Feedback(id="", run=run, verdict="explanation", at=at, assessment=about, comment=explanation.note)
    ]
    for place in range(MOST_SUSPECTS):
        record = Feedback(id="", run=run, verdict="explanation", at=at, assessment=Assessment(str(place + 1)))
        for suspect in explanation.suspects[place : place + 1]:
            record.assessment = Assessment(str(place + 1), run=suspect.run, turn=suspect.turn)
            record.span, record.cause = suspect.span, suspect.cause
            record.comment, record.quote = suspect.reason, suspect.quote
        records.append(record)
    workspace.pipeline.write_assessments(records)


@operation()
def explanation(workspace: Workspace, run: str) -> Explanation | None:
    """Return the stored explanation of the run with this whole id, if there is one."""
    records = {
        each.assessment.name: (each, each.assessment)
        for each in workspace.store.feedback(run, assessments=True)
        if each.verdict == "explanation" and each.assessment
    }
    if "0" not in records:
        return None
    (header, about), *places = (records[name] for name in sorted(records))
    suspects = [
        ExplainedSuspect(
            run=where.run or run,
            span=each.span,
            turn=where.turn,
            cause=each.cause or "",
            reason=each.comment,
            quote=each.quote or "",
        )
        for each, where in places
        if each.span and each.comment
    ]
    return Explanation(
        suspects=suspects,
        model=about.model or "",
        cost=about.cost,
        note=header.comment,
        complaint_hash=about.definition,
        at=header.at,
    )
