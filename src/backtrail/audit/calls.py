"""Reads audit entries as write calls, whatever their order and however often they were sent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cache, partial
from itertools import count
from typing import Literal

import msgspec
from msgspec import Struct, structs

from backtrail.audit.chain import AdminEvent, forgotten_hashes, is_sound, lost_its_content
from backtrail.audit.corrections import without_replaced
from backtrail.audit.entries import CALL_KINDS, AuditLine, AuditLog, AuditQuery, CallMetadata, ChainEntry
from backtrail.audit.merging import CallReport, Reports, merge_reports, status_of
from backtrail.trace.records import Effect
from backtrail.trace.repair import derived_id
from backtrail.trace.times import from_us

Outcome = Literal["unknown", "ok", "error", "rejected", "cancelled", "paused"]
Damage = Literal["edited", "wiped", "unreadable"]
DAMAGE_NOTES: dict[Damage, str] = {
    "edited": "Edited after it was written: it does not match its hash.",
    "wiped": "Its content was removed, and no erasure is on record for it.",
    "unreadable": "Damaged or edited: this entry cannot be read.",
}
_LATEST_US = 250_000_000_000_000_000  # in the year 9892: an edited time may be past what a datetime holds


class AuditedCall(Struct, kw_only=True):
    """A row of the audit log: a write call, or something that was done to the stores."""

    run: str | None
    span: str | None = None
    tool: str
    key: str | None = None
    outcome: Outcome
    at: datetime
    effect: Effect | None = None
    after_the_fact: bool = False
    agent: str | None = None
    user: str | None = None
    input: str | None = None
    output: str | None = None
    erased: bool = False  # by `forget --audit`
    entries: list[str] = []  # their numbers, as `CHAIN-SEQ`
    damage: Damage | None = None


class CallEntries(Struct):
    """A row, with the entries that it was read from, the most reliable first."""

    call: AuditedCall
    entries: list[ChainEntry]


def find_calls(log: AuditLog, query: AuditQuery, tool: str | None = None) -> list[CallEntries]:
    """Return the calls in the query's range of which some entry matches it, newest first."""
    # A call has several entries and stores cannot filter by tool, so ask for more until there are enough.
    for attempt in count(1):
        limit = query.limit * 4**attempt
        found = log.find(structs.replace(query, kinds=CALL_KINDS, limit=limit))
        runs, ids = list({chained.entry.run for chained in found}), {chained.entry.id for chained in found}
        related = log.find(AuditQuery(runs=runs, kinds=CALL_KINDS)) if runs else []
        matching = [
            row
            for row in read_rows(log, related)
            if tool in (None, row.call.tool)
            and _is_in_range(row.entries[0].entry.at_us, query)
            and any(chained.entry.id in ids for chained in row.entries)
        ]
        if not limit or len(found) < limit or len(matching) >= query.limit:
            break
    return matching[: query.limit or None]


def read_rows(log: AuditLog, entries: Iterable[ChainEntry]) -> list[CallEntries]:
    """Return the rows that these entries make, newest first. A damaged entry marks its row and no other."""
    rows: list[CallEntries] = []
    runs: defaultdict[str, dict[str, CallReport]] = defaultdict(dict)
    for chained in without_replaced(entries):
        entry = chained.entry
        try:
            if entry.kind in CALL_KINDS:
                metadata = msgspec.json.decode(entry.facts, type=CallMetadata)
                line = msgspec.json.decode(entry.line or "{}", type=AuditLine)
                runs[entry.run][entry.id] = CallReport(chained, metadata, line)
            else:
                rows.append(_admin_row(chained, msgspec.json.decode(entry.facts, type=AdminEvent)))
        except (msgspec.DecodeError, RecursionError):
            rows.append(_bare_row(chained, "(unreadable entry)", "unreadable"))
    rows += [row for reports in runs.values() for row in _rows_of_run(list(reports.values()))]
    forgotten = cache(partial(forgotten_hashes, log))
    for row in rows:
        emptied = {chained.hash for chained in row.entries if lost_its_content(chained)}
        row.call.entries = [each.number for each in sorted(row.entries, key=lambda each: each.seq)]
        if not all(map(is_sound, row.entries)):
            row.call.damage = row.call.damage or "edited"
        elif emptied and not emptied <= forgotten():
            row.call.damage = "wiped"
        else:
            row.call.erased = bool(emptied)
    return sorted(rows, key=lambda row: (row.call.at, row.entries[0].seq), reverse=True)


def _is_in_range(at_us: int, query: AuditQuery) -> bool:
    started = query.since_us is None or at_us >= query.since_us
    return started and (query.until_us is None or at_us < query.until_us)


def _rows_of_run(reports: Reports) -> Iterator[CallEntries]:
    calls = merge_reports(reports)
    yield from map(_call_row, calls)
    # An edit may be the very reason why an entry belongs to no call.
    for report in set(reports).difference(*calls):
        if not is_sound(report.chained):
            yield _bare_row(report.chained, report.metadata.tool, "edited")


def _call_row(reports: Reports) -> CallEntries:
    first, status = reports[0], status_of(reports)
    metadata = first.metadata
    call = AuditedCall(
        run=first.chained.entry.run,
        span=derived_id(metadata.span, metadata.index) if first.kind == "ask" else metadata.span,
        tool=metadata.tool,
        key=_first(report.metadata.key for report in reversed(reports)),  # an intent's key is never masked
        outcome="unknown" if status == "open" else status,
        at=_time_of(first.chained),
        effect=metadata.effect,
        after_the_fact=first.kind not in ("intent", "outcome"),
        agent=_first(report.metadata.agent for report in reports),
        user=_first(report.line.user for report in reports),
        input=_first(report.line.input for report in reports),
        output=_first(report.line.output for report in reports),
    )
    return CallEntries(call, [report.chained for report in reports])


def _admin_row(chained: ChainEntry, event: AdminEvent) -> CallEntries:
    row = _bare_row(chained, f"backtrail {chained.entry.kind}", None)
    row.call = structs.replace(row.call, span=event.span, outcome="ok", user=event.by, input=event.what)
    return row


def _bare_row(chained: ChainEntry, tool: str, damage: Damage | None) -> CallEntries:
    run, at = chained.entry.run or None, _time_of(chained)
    return CallEntries(AuditedCall(run=run, tool=tool, outcome="unknown", at=at, damage=damage), [chained])


def _time_of(chained: ChainEntry) -> datetime:
    return from_us(min(max(chained.entry.at_us, 0), _LATEST_US))


def _first(texts: Iterable[str | None]) -> str | None:
    return next(filter(None, texts), None)
