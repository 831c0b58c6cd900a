"""Pins, prunes and forgets runs."""

from functools import partial

from msgspec import Struct

from backtrail.api import evals
from backtrail.api.audit import record, who
from backtrail.api.known_values import lasting_records, remasking, runs_that_know
from backtrail.api.registry import operation
from backtrail.api.runs import find_run
from backtrail.api.why import person_named
from backtrail.errors import BacktrailError, Expired
from backtrail.retention import policy
from backtrail.retention.forget import Mentions, erase_mentions, find_mentions
from backtrail.retention.policy import Pruned
from backtrail.store.interface import StoredRun
from backtrail.trace.times import parse_time
from backtrail.workspace import Workspace


class ForgetResult(Struct):
    """Counts what mentions a person."""

    runs: list[str]  # whose spans and whole values go
    names: list[str]  # of those runs
    pinned: int  # of those runs
    other_traces: int  # that are not runs
    unopened: int  # traces that were too many to look into
    summaries: int  # that lose a user, a session or a tag
    labels: int  # rejection kinds, and step, tool and score names in signals
    comments: int
    audit_entries: int  # their content goes only when asked for
    eval_results: int  # that lose a reason for a failure
    erased: bool


@operation(changes=True)
def pin(workspace: Workspace, run: str, pinned: bool = True) -> StoredRun:
    found = find_run(workspace, run)
    if pinned and (gone := policy.why_gone(found, workspace.settings.retention)):
        raise Expired(f"{found.summary.name} has nothing left to pin. {gone}")
    record(workspace, "pin", "pinned" if pinned else "unpinned", found.summary.id)
    workspace.store.pin(found.summary.id, pinned)
    return find_run(workspace, found.summary.id)


@operation("admin", changes=True)
def prune(workspace: Workspace, now: str | None = None) -> Pruned:
    if now and now.strip()[-1:] in tuple("smhdw"):  # elsewhere that is a time ago, which would prune nothing
        raise BacktrailError("Give the time to prune at as a date, such as 2026-09-21 or 2026-09-21T02:00.")
    return policy.prune(workspace.store, workspace.settings.retention, parse_time(now) if now else None)


@operation("admin", changes=True)
def forget(workspace: Workspace, value: str, erase: bool = False, audit: bool = False) -> ForgetResult:
    """Find what mentions a person, and erase it if `erase` is set."""
    person = person_named(workspace, value, is_for_erasing=True)
    known_to = runs_that_know(workspace, value)
    hiding = [run for run, is_confidential in known_to.items() if is_confidential]
    found = find_mentions(
        workspace.store, person, workspace.reading_keys, partial(remasking, workspace), hiding
    )
    results = evals.results_without(workspace, person.is_in)
    if erase:
        for key, result in results.items():
            workspace.store.kv_put(evals.NAMESPACE, key, result)
        erase_mentions(
            workspace.store,
            found,
            audit=audit,
            by=who(),
            known_to=list(known_to),
            lasting=partial(lasting_records, workspace, value),
        )
    return _counted(found, len(results), erase)


def _counted(found: Mentions, eval_results: int, erased: bool) -> ForgetResult:
    return ForgetResult(
        runs=[run.summary.id for run in found.traces],
        names=[run.summary.name for run in found.traces],
        pinned=sum(run.pinned for run in found.traces),
        other_traces=len(found.other_traces),
        unopened=found.unopened,
        summaries=len(found.summaries),
        labels=len(found.labels),
        comments=len(found.comments),
        audit_entries=len(found.audit),
        eval_results=eval_results,
        erased=erased,
    )
