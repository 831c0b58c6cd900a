"""Where did this mail come from?"""

import re
from collections.abc import Callable
from datetime import datetime

from msgspec import Struct

from backtrail.api.registry import operation
from backtrail.audit.calls import accounts
from backtrail.audit.entries import AuditQuery
from backtrail.audit.terms import query_terms
from backtrail.errors import BacktrailError
from backtrail.retention.forget import Person
from backtrail.store.interface import RunQuery, StoredRun
from backtrail.trace.records import Span
from backtrail.trace.tree import build_tree
from backtrail.trace.values import printable
from backtrail.workspace import Workspace

_RUN_AND_SPAN = re.compile(r"(00-)?(?P<run>[0-9a-f]{32})(-(?P<span>[0-9a-f]{16})(-[0-9a-f]{2})?)?")
_TRACES_SEARCHED = 200


class WhyResult(Struct):
    run: str | None
    span: str | None
    tool: str
    at: datetime
    outcome: str
    agent: str | None


@operation("reader", "auditor")
def why(workspace: Workspace, text: str, limit: int = 50) -> list[WhyResult]:
    """The write calls that had this key, returned this id or held this value, newest first."""
    person, limit = person_named(workspace, text), max(limit, 0)
    causes = (
        _causes(workspace, AuditQuery(terms=person.terms, limit=limit))
        or _named_causes(workspace, person.value)
        or _undeclared_causes(workspace, person)
    )
    return causes[: limit or None]


def person_named(workspace: Workspace, text: str) -> Person:
    # A mail's address and its Message-ID are often copied with their angle brackets.
    if not (text := printable(text).strip().strip("<>")):
        raise BacktrailError("The value is empty. Give an email address, a name, an id or a key.")
    handles = workspace.handles(text)
    return Person(text, handles, query_terms(text, handles, workspace.keys.hash_secrets()))


def _causes(workspace: Workspace, query: AuditQuery) -> list[WhyResult]:
    calls = (account.call for account in accounts(workspace.store.audit, query))
    return [WhyResult(call.run, call.span, call.tool, call.at, call.outcome, call.agent) for call in calls]


def _named_causes(workspace: Workspace, text: str) -> list[WhyResult]:
    """A run's id, a `traceparent` and a key each name their run, and the last two a span of it."""
    if not (named := _RUN_AND_SPAN.fullmatch(text.lower())):
        return []
    audited = _causes(workspace, AuditQuery(runs=[named["run"]]))
    if causes := [cause for cause in audited if named["span"] in (None, cause.span)]:
        return causes
    run = workspace.store.run(named["run"])
    return _traced_causes(workspace, [run] if run else [], lambda span: span.id == named["span"])


def _undeclared_causes(workspace: Workspace, person: Person) -> list[WhyResult]:
    """A tool that declares no effect may write all the same, and then only its trace knows."""

    def holds_it(span: Span) -> bool:
        return span.kind == "tool" and span.effect is None and person.is_in((span.input, span.output))

    query = RunQuery(words=person.value, mentions=person.handles, with_detail=True, limit=_TRACES_SEARCHED)
    return _traced_causes(workspace, workspace.store.runs(query), holds_it)


def _traced_causes(
    workspace: Workspace, runs: list[StoredRun], is_cause: Callable[[Span], bool]
) -> list[WhyResult]:
    return [
        WhyResult(span.run, span.id, span.name, span.started_at or run.at, span.status, run.summary.agent)
        for run in runs
        for span in build_tree(workspace.store.spans(run.summary.id))[::-1]
        if is_cause(span)
    ]
