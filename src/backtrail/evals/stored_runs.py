"""Applies `[[checks]]` to stored runs: new ones for the server, and past ones for `backtrail check`."""

import operator
import time
from collections.abc import Sequence
from datetime import timedelta

from msgspec import Struct, structs

from backtrail.api.query import run_query
from backtrail.api.registry import operation
from backtrail.errors import BacktrailError
from backtrail.evals.judge import BudgetedJudge
from backtrail.evals.stored_checks import CheckedRun, StoredCheck, read_checks
from backtrail.metrics.totals import grouped
from backtrail.render.problems import assessment_text
from backtrail.store.batching import slices
from backtrail.store.interface import StoredRun
from backtrail.store.new_runs import is_ready
from backtrail.trace.records import Feedback
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace

_PAGE, _PAGE_SECONDS = 200, 5
_MOST_EXAMPLES = 20


class CheckExample(Struct):
    run: str
    check: str
    outcome: str
    reason: str


class CheckTotals(Struct):
    """Counts runs."""

    checked: int = 0  # some check passed or failed
    failed: int = 0
    unknown: int = 0  # some check could not be made
    skipped: int = 0  # still running, or without detail
    examples: list[CheckExample] = []


class CheckedPage(Struct):
    totals: CheckTotals
    next: str | None  # the cursor from which to go on


class RunChecker:
    def __init__(self, workspace: Workspace, checks: Sequence[StoredCheck]) -> None:
        self._workspace, self._checks = workspace, checks
        self._judge = BudgetedJudge(workspace.settings, workspace.store)

    def batch_size(self, usual: int) -> int:
        """Return how many runs to check at once. A judge's verdict is stored at once, as it is paid for."""
        return 1 if any(check.asks_judge for check in self._checks) else usual

    def check(self, runs: Sequence[StoredRun]) -> list[list[Feedback]]:
        """Check the runs, store the results that changed, and return each run's results."""
        store = self._workspace.store
        selected = [(check, self._selected(check, runs)) for check in self._checks]
        stored: list[Feedback] = []
        changed: list[Feedback] = []
        for run in (run.summary for run in runs):
            due = [check for check, ids in selected if run.id in ids]
            if due and (spans := store.spans(run.id)):
                checked = CheckedRun(self._workspace, run, build_tree(spans))
                earlier = [
                    each for each in store.feedback(run.id, assessments=True) if each.verdict == "check"
                ]
                for result in (self._result(checked, check, earlier) for check in due):
                    (stored if any(_same(result, old) for old in earlier) else changed).append(result)
        # A reason quotes its run, which may have been forgotten meanwhile.
        changed = [each for each in changed if not each.comment or self._is_kept(each.run)]
        self._workspace.pipeline.write_assessments(changed)
        return list(grouped(stored + changed, lambda each: each.run).values())

    def _result(self, run: CheckedRun, check: StoredCheck, stored: Sequence[Feedback]) -> Feedback:
        """Return the check's result. The judge is not asked again what it has decided."""
        for each in stored if check.asks_judge else ():
            old = each.assessment
            if old and old.value is not None and (old.name, old.definition) == (check.name, check.definition):
                return each
        return run.assess(check, self._judge)

    def _selected(self, check: StoredCheck, runs: Sequence[StoredRun]) -> set[str]:
        sampled = {run.summary.id: run.at for run in runs if check.samples(run.summary.id)}
        if not (sampled and check.where):
            return set(sampled)
        times = {"since": min(sampled.values()), "until": max(sampled.values()) + timedelta(microseconds=1)}
        query = run_query(self._workspace, {"where": check.where})
        found = self._workspace.store.runs(structs.replace(query, with_detail=True, limit=0, **times))
        return sampled.keys() & {run.summary.id for run in found}

    def _is_kept(self, run: str) -> bool:
        return bool((found := self._workspace.store.run(run)) and found.detail == "kept")


def _same(new: Feedback, old: Feedback) -> bool:
    return (new.assessment, new.comment) == (old.assessment, old.comment)


@operation(changes=True)
def check_page(
    workspace: Workspace,
    where: str | None = None,
    since: str | None = None,
    name: str | None = None,
    before: str | None = None,
) -> CheckedPage:
    """Apply this host's checks to the next few runs that match, newest first."""
    checks = [check for check in read_checks(workspace) if name in (None, check.name)]
    if not checks:
        raise BacktrailError(
            f"There is no check{f' called {name!r}' if name else ''}. "
            "Add one under [[checks]] in backtrail.toml; docs/checks.md has examples."
        )
    query = structs.replace(run_query(workspace, {"where": where, "since": since}), before=before)
    checker, totals, deadline = RunChecker(workspace, checks), CheckTotals(), time.monotonic() + _PAGE_SECONDS
    if before is None:
        everything = sum(group.runs for group in workspace.store.groups(query, "failed"))
        kept = workspace.store.groups(structs.replace(query, with_detail=True), "failed")
        totals.skipped = everything - sum(group.runs for group in kept)
    runs = workspace.store.runs(structs.replace(query, with_detail=True, limit=_PAGE))
    for some in slices(runs, checker.batch_size(_PAGE)):
        ready = list(filter(is_ready, some))
        totals.skipped += len(some) - len(ready)
        for results in checker.check(ready):
            _count(totals, results)
        if time.monotonic() > deadline:
            return CheckedPage(totals, some[-1].cursor)
    return CheckedPage(totals, runs[-1].cursor if len(runs) == _PAGE else None)


def check_past_runs(
    workspace: Workspace, where: str | None, since: str | None, name: str | None
) -> CheckTotals:
    """Check every run that matches, a page at a time, so that no request to a server takes long."""
    page = check_page(workspace, where, since, name)
    totals = page.totals
    while page.next:
        page = check_page(workspace, where, since, name, page.next)
        totals = CheckTotals(*map(operator.add, structs.astuple(totals), structs.astuple(page.totals)))
        del totals.examples[_MOST_EXAMPLES:]
    return totals


def _count(totals: CheckTotals, results: Sequence[Feedback]) -> None:
    outcomes = [assessment_text(each)[0] for each in results]
    totals.checked += "passed" in outcomes or "failed" in outcomes
    totals.failed += "failed" in outcomes
    totals.unknown += "not made" in outcomes
    for each, outcome in zip(results, outcomes, strict=True):
        if each.assessment and each.comment and len(totals.examples) < _MOST_EXAMPLES:
            totals.examples.append(CheckExample(each.run, each.assessment.name, outcome, each.comment))
