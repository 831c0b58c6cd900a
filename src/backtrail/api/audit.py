"""Lists, opens and verifies the audit log."""

import getpass
import re
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from msgspec import Struct

from backtrail.api.known_values import withholder
from backtrail.api.registry import operation
from backtrail.api.runs import find_run
from backtrail.audit.calls import AuditedCall, CallEntries, find_calls, read_rows
from backtrail.audit.chain import AdminEvent, ChainVerdict, record_admin_event, verify
from backtrail.audit.entries import CALL_KINDS, AuditLog, AuditQuery, EntryKind
from backtrail.audit.terms import key_term
from backtrail.errors import BacktrailError, NotFound
from backtrail.store.codec import decompress
from backtrail.trace.times import parse_time, to_us
from backtrail.trace.values import decode
from backtrail.workspace import Workspace

asker: ContextVar[str | None] = ContextVar("asker", default=None)
"""A server sets it to the name of the token or the person that asks."""

_RUN_PREFIX = re.compile(r"(?:run |.*-\d{4}-\d\d-\d\d-|https?://\S+/runs/)?([0-9a-f]{8,32})(?:[?#]\S*)?")
_ENTRY_NUMBER = re.compile(r"(?P<chain>[0-9a-f]+)-(?P<seq>[0-9]{1,18})")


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
    entry: str | None = None,
) -> list[AuditedCall]:
    """List write calls and reveals, newest first.

    `everything` adds reads by replays, pins, erasures and expiry. `entry` lists one numbered entry's row.
    """
    log = workspace.store.audit
    if entry:
        return _rows_of_entry(log, entry)
    query = AuditQuery(
        run_prefix=_run_prefix(workspace, run) if run else None,
        kinds=("reveal", "read", "forget", "expiry", "remask", "pin") if everything else ("reveal",),
        since_us=to_us(parse_time(since)) if since else None,
        until_us=to_us(parse_time(until)) if until else None,
        limit=max(limit, 0),
    )
    admin = [row for row in read_rows(log, log.find(query)) if tool in (None, row.call.tool)]
    rows = [row.call for row in find_calls(log, query, tool) + admin]
    return sorted(rows, key=lambda row: row.at, reverse=True)[: query.limit or None]


def _rows_of_entry(log: AuditLog, number: str) -> list[AuditedCall]:
    if not (named := _ENTRY_NUMBER.fullmatch(number.strip())):
        raise BacktrailError(
            f"{number!r} is not an entry's number. Write it as CHAIN-N, such as 9f3a61c07b2e-40."
        )
    found = log.read(named["chain"], int(named["seq"]) - 1, 1)
    if found and found[0].entry.kind in CALL_KINDS:
        found = log.find(AuditQuery(runs=[found[0].entry.run], kinds=CALL_KINDS))
    return [row.call for row in read_rows(log, found) if named[0] in row.call.entries]


@operation("auditor", changes=True)
def audit_show(workspace: Workspace, call: str | None = None, span: str | None = None) -> list[SealedCall]:
    """Return the calls of a run or an idempotency key, or else the newest call. This is audited."""
    log = workspace.store.audit
    found = find_calls(log, AuditQuery(terms=[key_term(call)]) if call else AuditQuery(limit=1))
    if call and not found:
        found = find_calls(log, AuditQuery(run_prefix=_run_prefix(workspace, call)))
    found = [row for row in found[::-1] if (row.call.span or "").startswith((span or "").lower())]
    if not found:
        raise NotFound("The audit log has no such write call. `backtrail audit list` shows those it has.")
    only = found[0].call.span if len(found) == 1 else None
    for run in dict.fromkeys(row.entries[0].entry.run for row in found):
        record(workspace, "reveal", "audited arguments", run, only)
    return [SealedCall(row.call, _sealed(row)) for row in found]


def open_arguments(workspace: Workspace, call: SealedCall) -> Any:
    """Decrypt a call's arguments with the caller's own key, so that a server never needs it."""
    if not call.sealed:
        return None
    arguments = decompress(workspace.reading_keys.unseal("audit", call.sealed))
    withhold = withholder(workspace, call.call.run or "")
    return decode(withhold(arguments) if withhold else arguments)


@operation("auditor")
def audit_verify(workspace: Workspace, head: str | None = None) -> ChainVerdict:
    return verify(workspace.store.audit, head)


def record(workspace: Workspace, kind: EntryKind, what: str, run: str, span: str | None = None) -> None:
    record_admin_event(workspace.store.audit, kind, AdminEvent(what, who(), span), run)


def run_prefix_in(text: str) -> str | None:
    """Return the run id, or its first eight digits or more, in an id, a run's name or a link to a run."""
    found = _RUN_PREFIX.fullmatch(text.strip().lower())
    return found[1] if found else None


def _run_prefix(workspace: Workspace, name: str) -> str:
    """Resolve a run's name without its summary where possible, since the audit log outlives summaries."""
    return run_prefix_in(name) or find_run(workspace, name).summary.id


def _sealed(row: CallEntries) -> bytes | None:
    return next((chained.entry.sealed for chained in row.entries if chained.entry.sealed), None)
