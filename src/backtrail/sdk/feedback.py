"""Reports that a run's answer was wrong, or right. As in all tracing, nothing here raises or waits."""

import os
import re
from typing import Literal

from backtrail.errors import BacktrailError
from backtrail.privacy.links import feedback_link
from backtrail.sdk import annotations, guard, interceptor, runtime
from backtrail.trace.records import Feedback
from backtrail.trace.times import now
from backtrail.trace.values import printable

Verdict = Literal["wrong", "right"]
_VERDICTS: dict[str, Verdict] = {"wrong": "wrong", "right": "right"}


@guard.suppress_internal_errors
def feedback(run_id: str | None = None, verdict: Verdict = "wrong", comment: str | None = None) -> None:
    """Report a run, by default the current one. It need not be stored yet. `flush()` waits for this."""
    if runtime.get().recording and not interceptor.active:
        runtime.get().add_feedback(new_report(_named_or_current(run_id), verdict, comment))
        if runtime.exiting:
            runtime.finish_late_run()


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


def whole_id(text: str) -> str | None:
    """Return a run's whole id, also when it is written as a UUID, or None for any other text."""
    digits = text.strip().lower().replace("-", "")
    return digits if re.fullmatch("[0-9a-f]{32}", digits) else None


def _named_or_current(run_id: str | None) -> str:
    if run := whole_id(str(run_id or annotations.run_id())):
        return run
    raise BacktrailError("Feedback needs a run's whole id, as `backtrail.run_id()` gives it.")
