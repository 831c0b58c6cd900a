"""Finds the call that a mail, a booking or another effect came from."""

import re
from collections.abc import Callable
from datetime import datetime
from urllib.parse import unquote

from msgspec import Struct

from backtrail.api.audit import run_prefix_in
from backtrail.api.registry import operation
from backtrail.audit.calls import find_calls
from backtrail.audit.entries import AuditQuery
from backtrail.audit.terms import query_terms
from backtrail.errors import BacktrailError
from backtrail.retention.person import Person
from backtrail.store.interface import StoredRun
from backtrail.store.query import RunQuery
from backtrail.trace.records import Span
from backtrail.trace.tree import build_tree
from backtrail.trace.values import printable
from backtrail.workspace import Workspace

_RUN_AND_SPAN = re.compile(r"(00-)?(?P<run>[0-9a-f]{32})-(?P<span>[0-9a-f]{16})(-[0-9a-f]{2})?")
_ADDRESS = re.compile(r"[^\s<>()\[\]\",;:@`“”‘]{1,256}@[\w-]+(?:\.[\w-]+)*")
_PUNCTUATION = " <>()[]\"'`“”‘’,;.:!?"
TRACES_SEARCHED = 200


class WhyResult(Struct):
    run: str | None
    span: str | None
    tool: str
    at: datetime
    outcome: str
    agent: str | None
    audited: bool = True  # false for a span that only a trace holds, which is not known to have written


@operation("reader", "auditor")
def why(workspace: Workspace, text: str, limit: int = 50) -> list[WhyResult]:
    """Find the write calls that had this key, returned this id or held this value, newest first."""
    text, limit = printable(text).strip(), max(limit, 0)
    people = [person_named(workspace, value) for value in _values_in(text)]
    as_typed = query_terms(text, [], workspace.keys.hash_secrets())  # an id may really end in a full stop
    terms = [*as_typed, *(term for person in people for term in person.terms)]
    causes = (
        _causes(workspace, AuditQuery(terms=terms, limit=limit))
        or _named_causes(workspace, people[0].value)
        or [cause for person in people for cause in _undeclared_causes(workspace, person)]
    )
    return causes[: limit or None]


def _values_in(text: str) -> list[str]:
    """Return the values in text as people copy it: the addresses of a mail header, or one bare value."""
    if text.lower().lstrip("<").startswith("mailto:"):
        text = unquote(text.partition("?")[0])
    if addresses := _ADDRESS.findall(text):
        return list(dict.fromkeys(address.lstrip("'") for address in addresses))
    bare = text.removeprefix("tel:").strip(_PUNCTUATION)
    return [text if "(" in text and ")" in bare else bare or text]  # a phone number may start with a bracket


def person_named(workspace: Workspace, text: str, *, is_for_erasing: bool = False) -> Person:
    """Return the person or id that `text` names. Several addresses are refused, as they name several."""
    value, *others = _values_in(printable(text).strip())
    if others:
        raise BacktrailError("That names several addresses. Give one at a time.")
    if not value.strip("<>"):
        raise BacktrailError("The value is empty. Give an email address, a name, an id or a key.")
    handles = workspace.handles(value)
    numbers = workspace.handles(value, records=True)[len(handles) :]
    terms = query_terms(value, handles, workspace.keys.hash_secrets())
    return Person(value, handles, terms, numbers, is_for_erasing)


def _causes(workspace: Workspace, query: AuditQuery) -> list[WhyResult]:
    calls = (row.call for row in find_calls(workspace.store.audit, query))
    return [WhyResult(call.run, call.span, call.tool, call.at, call.outcome, call.agent) for call in calls]


def _named_causes(workspace: Workspace, text: str) -> list[WhyResult]:
    """Return the calls of a run named by its id, or the one span that a `traceparent` or a key names."""
    if prefix := run_prefix_in(text):
        return _causes(workspace, AuditQuery(run_prefix=prefix))
    if not (named := _RUN_AND_SPAN.fullmatch(text.lower())):
        return []
    audited = _causes(workspace, AuditQuery(runs=[named["run"]]))
    if causes := [cause for cause in audited if cause.span == named["span"]]:
        return causes
    run = workspace.store.run(named["run"])
    return _traced_causes(workspace, [run] if run else [], lambda span: span.id == named["span"])


def _undeclared_causes(workspace: Workspace, person: Person) -> list[WhyResult]:
    """Search the newest traces for tools that declare no effect, since they may write all the same."""

    def holds_it(span: Span) -> bool:
        undeclared = span.effect is None and workspace.settings.effect_of(span.name) != "read"
        return span.kind == "tool" and undeclared and person.is_in((span.input, span.output))

    query = RunQuery(words=person.value, mentions=person.handles, with_detail=True, limit=TRACES_SEARCHED)
    return _traced_causes(workspace, workspace.store.runs(query), holds_it)


def _traced_causes(
    workspace: Workspace, runs: list[StoredRun], is_cause: Callable[[Span], bool]
) -> list[WhyResult]:
    return [
        WhyResult(
            span.run, span.id, span.name, span.started_at or run.at, span.status, run.summary.agent, False
        )
        for run in runs
        for span in build_tree(workspace.store.spans(run.summary.id))[::-1]
        if is_cause(span)
    ]
