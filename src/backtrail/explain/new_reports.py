"""Explains each new report, as a periodic job of the server."""

from collections import defaultdict
from datetime import datetime, timedelta

from backtrail.api.explanations import explanation
from backtrail.api.feedback import is_open
from backtrail.evals.judge import BudgetedJudge
from backtrail.explain.explaining import complaint_hash, explain
from backtrail.trace.records import Feedback
from backtrail.trace.times import now
from backtrail.workspace import Workspace

_NEW_FOR = timedelta(days=4)  # long enough for a spent budget or a weekend's outage
_WAIT_FOR_A_COMMENT = timedelta(seconds=10)
_FIRST_RETRY = timedelta(minutes=1)


class ReportExplainer:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._retries: dict[str, tuple[datetime, timedelta]] = {}  # by run: when, and the wait after that

    def explain_new_reports(self) -> None:
        if not self._workspace.settings.judge.model:
            return
        reported: defaultdict[str, list[Feedback]] = defaultdict(list)
        for report in self._workspace.store.feedback():
            reported[report.run].append(report)
        self._retries = {run: retry for run, retry in self._retries.items() if run in reported}
        for run, reports in reported.items():
            if not any(map(_is_new, reports)) or not self._is_due(run, reports):
                continue
            # Set first, so that after a failure or a spent budget the run waits longer each time.
            _, wait = self._retries.get(run, (None, _FIRST_RETRY))
            self._retries[run] = now() + wait, wait * 4
            explain(self._workspace, run, BudgetedJudge(self._workspace.settings, self._workspace.store))
            del self._retries[run]

    def _is_due(self, run: str, reports: list[Feedback]) -> bool:
        if run in self._retries and now() < self._retries[run][0]:
            return False
        earlier = explanation(self._workspace, run)
        if earlier and earlier.complaint_hash == complaint_hash(reports):
            return False
        stored = self._workspace.store.run(run)
        return bool(stored and stored.detail == "kept" and stored.summary.stop != "running")


def _is_new(report: Feedback) -> bool:
    age = now() - report.at
    return is_open(report) and age < _NEW_FOR and bool(report.comment or age > _WAIT_FOR_A_COMMENT)
