"""Scores a run, or reports its answer as wrong or right. As in all tracing, nothing here raises or waits."""

import math
import os
import re
from typing import Literal

from backtrail.errors import BacktrailError
from backtrail.log import warn_once
from backtrail.privacy.links import feedback_link
from backtrail.sdk import annotations, guard, interceptor, runtime
from backtrail.sdk.span import parent_span
from backtrail.trace.records import MAX_SCORE, Assessment, Feedback, Score
from backtrail.trace.times import now
from backtrail.trace.values import printable

Verdict = Literal["wrong", "right"]
_VERDICTS: dict[str, Verdict] = {"wrong": "wrong", "right": "right"}
_NAME_CHARS = 200


@guard.suppress_internal_errors
def feedback(run_id: str | None = None, verdict: Verdict = "wrong", comment: str | None = None) -> None:
    """Report a run, by default the current one. It need not be stored yet. `flush()` waits for this."""
    if _is_sending():
        _send(new_report(_named_or_current(run_id), verdict, comment))


@guard.suppress_internal_errors
def score(name: str, value: float, of: float | None = None, *, run: str | None = None) -> None:
    """Score the current step or run or, from any process, the run with the id `run`. Higher is better."""
    if not hasattr(value, "__float__"):
        warn_once(f"A score was not recorded, because it is a {type(value).__name__}. Give it as a number.")
        return
    if not (math.isfinite(value) and math.isfinite(of or 0)):
        return
    active = parent_span()
    if run is None and active and active.span.status == "open":
        mark = Score(float(value), None if of is None else float(of))
        active.span.scores = {**(active.span.scores or {}), str(name): mark}
    elif _is_sending() and (run is not None or active):  # such as in a task that outlived its run
        _send(new_score(_named_or_current(run), name, value, of))
    elif _is_sending():
        warn_once("A score outside a run was not recorded. Name its run: score(name, value, run=ID).")


def feedback_url(run_id: str | None = None) -> str | None:
    """Return a link with which anyone can report this run, by default the current one, and read nothing.

    Returns None outside a run, and while nothing is recorded.
    """
    try:
        exporter = runtime.get()
        if not exporter.recording or not (run_id or annotations.run_id()):
            return None
        workspace = exporter.workspace
        return feedback_link(workspace.public_url, workspace.keys.hash_secret, _named_or_current(run_id))
    except Exception as error:
        guard.on_error(error)
        return None


def new_report(run: str, verdict: str, comment: str | None) -> Feedback:
    """Return a new report. It is not masked yet: `Pipeline.write_feedback` does that."""
    if not (known := _VERDICTS.get(str(verdict).strip().lower())):
        raise BacktrailError('The verdict must be "wrong" or "right".')
    said = printable(str(comment or "")).replace("\r\n", "\n").strip()
    return Feedback(id=os.urandom(8).hex(), run=run, verdict=known, comment=said or None, at=now())


def new_score(run: str, name: str, value: float, of: float | None) -> Feedback:
    """Return a score for a run. `Pipeline.write_feedback` masks it and gives it its id."""
    if not (name := printable(str(name)).strip()) or len(name) > _NAME_CHARS:
        raise BacktrailError(f"A score's name must have 1 to {_NAME_CHARS} characters.")
    if not (math.isfinite(value) and math.isfinite(of or 0)):
        raise BacktrailError("A score must be a finite number.")
    if max(abs(value), abs(of or 0)) > MAX_SCORE:
        raise BacktrailError(
            f"A score must be between -{MAX_SCORE:,} and {MAX_SCORE:,}. Use a smaller scale."
        )
    if of is not None and value > of:
        raise BacktrailError(
            f"The score {value:g} is above {of:g}, which `of` gives as the highest possible."
        )
    assessment = Assessment(name, float(value), None if of is None else float(of))
    return Feedback(id="", run=run, verdict="score", at=now(), assessment=assessment)


def whole_id(text: str) -> str | None:
    """Return a run's whole id, also when it is written as a UUID, or None for any other text."""
    digits = text.strip().lower().replace("-", "")
    return digits if re.fullmatch("[0-9a-f]{32}", digits) else None


def _is_sending() -> bool:
    return runtime.get().recording and not interceptor.active


def _send(record: Feedback) -> None:
    runtime.get().add_feedback(record)
    if runtime.exiting:
        runtime.finish_late_run()


def _named_or_current(run_id: str | None) -> str:
    if run := whole_id(str(run_id or annotations.run_id())):
        return run
    raise BacktrailError("Feedback or a score needs a run's whole id, as `backtrail.run_id()` gives it.")
