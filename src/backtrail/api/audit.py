"""Reading the audit log."""

import getpass
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from msgspec import Struct

from backtrail.api.registry import operation
from backtrail.api.runs import find_run
from backtrail.audit.calls import AuditedCall, CallEntries, accounts
from backtrail.audit.chain import AdminEvent, ChainVerdict, admin_events, record_admin_event, verify
from backtrail.audit.entries import AuditQuery, Entry, EntryKind
from backtrail.audit.terms import key_term
from backtrail.errors import NotFound
from backtrail.store.codec import decompress
from backtrail.trace.times import from_us, parse_time, to_us
from backtrail.trace.values import decode
from backtrail.workspace import Workspace

asker: ContextVar[str | None] = ContextVar("asker", default=None)
"""A server sets it to the name of the token that asks."""

_RUN_ID_DIGITS = 32


class SealedCall(Struct):
    call: AuditedCall
    sealed: bytes | None  # its whole arguments, for the audit key


def who() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return asker.get() or getpass.getuser()
    return "unknown"


@operation("auditor")
def audit_list(
    workspace: Workspace,
    run: str | None = None,
    tool: str | None = None,
    since: str | None = None,
    until: str | None = None,
    limit: int = 50,
    everything: bool = False,
) -> list[AuditedCall]:
    """Write calls and reveals, newest first. `everything` adds reads by replays, erasures and expiry."""
    query = AuditQuery(
        runs=[_run_id(workspace, run)] if run else (),
        kinds=("reveal", "read", "forget", "expiry") if everything else ("reveal",),
        since_us=to_us(parse_time(since)) if since else None,
        until_us=to_us(parse_time(until)) if until else None,
        limit=max(limit, 0),
    )
    log = workspace.store.audit
    rows = [account.call for account in accounts(log, query, tool)]
    rows += [
        row for row in (_deed_row(*deed) for deed in admin_events(log, query)) if tool in (None, row.tool)
    ]
    return sorted(rows, key=lambda row: row.at, reverse=True)[: query.limit or None]


@operation("auditor", changes=True)
def audit_show(workspace: Workspace, call: str | None = None, span: str | None = None) -> list[SealedCall]:
    """The calls of a run or with an idempotency key, else the newest call. This is entered as a reveal."""
    log = workspace.store.audit
    found = accounts(log, AuditQuery(terms=[key_term(call)]) if call else AuditQuery(limit=1))
    if call and not found:
        found = accounts(log, AuditQuery(runs=[_run_id(workspace, call)]))
    found = [account for account in found[::-1] if (account.call.span or "").startswith((span or "").lower())]
    if not found:
        raise NotFound("The audit log has no such write call. `backtrail audit list` shows those it has.")
    only = found[0].call.span if len(found) == 1 else None
    record(workspace, "reveal", "audited arguments", found[0].entries[0].run, only)
    return [SealedCall(account.call, _sealed(account)) for account in found]


def open_arguments(workspace: Workspace, call: SealedCall) -> Any:
    """With the asker's own key: a server never needs the one that reads."""
    return decode(decompress(workspace.reading_keys.unseal("audit", call.sealed))) if call.sealed else None


@operation("auditor")
def audit_verify(workspace: Workspace, head: str | None = None) -> ChainVerdict:
    return verify(workspace.store.audit, head)


def record(workspace: Workspace, kind: EntryKind, what: str, run: str, span: str | None = None) -> None:
    record_admin_event(workspace.store.audit, kind, AdminEvent(what, who(), span), run)


def _run_id(workspace: Workspace, name: str) -> str:
    """The audit log outlives summaries, so a whole id needs none."""
    return (
        name.lower()
        if len(name) == _RUN_ID_DIGITS and name.isalnum()
        else find_run(workspace, name).summary.id
    )


def _sealed(account: CallEntries) -> bytes | None:
    return next((entry.sealed for entry in account.entries if entry.sealed), None)


def _deed_row(entry: Entry, deed: AdminEvent) -> AuditedCall:
    return AuditedCall(
        run=entry.run or None,
        span=deed.span,
        tool=f"backtrail {entry.kind}",
        outcome="ok",
        at=from_us(entry.at_us),
        user=deed.by,
        input=deed.what,
    )
