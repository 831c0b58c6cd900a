"""What is kept for how long. Age counts from when a run was stored."""

import hashlib
from calendar import monthrange
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from typing import Literal

from msgspec import Struct

from backtrail.audit.chain import expire
from backtrail.settings import Retention
from backtrail.store.interface import RetentionRow, Store, StoredRun
from backtrail.trace.times import EPOCH, now

# An agent's process waits longer than a server, so it never does this work where a server runs.
SERVER_INTERVAL = timedelta(minutes=30)
AGENT_INTERVAL = timedelta(hours=1)
_SLICE_RUNS = 5000
_SHELF, _AGED_AT = "housekeeping", "aged_at"

Loss = Literal["values", "sampled", "expired"]


class Pruned(Struct):
    """How many runs lost what."""

    values: int = 0  # whole values alone
    sampled: int = 0
    expired: int = 0
    summaries: int = 0
    audit_entries: int = 0


def prune(store: Store, retention: Retention, at: datetime) -> Pruned:
    """Leaves what should be there at that time."""
    pruned = Pruned()
    deque(_pruning(store, retention, at, pruned, _SLICE_RUNS), 0)
    store.eraser.compact()
    return pruned


def age_when_due(store: Store, retention: Retention) -> None:
    deque(ageing(store, retention, SERVER_INTERVAL), 0)


def ageing(
    store: Store, retention: Retention, interval: timedelta, slice_runs: int = _SLICE_RUNS
) -> Iterator[None]:
    """Prunes, unless some process has within the interval. One that stops halfway leaves the rest due."""
    started, last = now(), store.kv_items(_SHELF).get(_AGED_AT)
    if last is None or abs(started - datetime.fromisoformat(last.decode())) >= interval:
        pruned = Pruned()
        yield from _pruning(store, retention, started, pruned, slice_runs)
        if last or pruned != Pruned():  # a pass that was cut short may have dropped, and not compacted
            store.eraser.compact()
        store.kv_put(_SHELF, _AGED_AT, started.isoformat().encode())


def _pruning(
    store: Store, retention: Retention, at: datetime, pruned: Pruned, slice_runs: int
) -> Iterator[None]:
    """Counts in `pruned`, and yields where the caller may pause. What is left after the full slices is done
    in one go, or processes that are all short would never get to its end."""
    eraser = store.eraser
    for loss, runs in _slices(_losses(store, retention, at), slice_runs):
        if loss == "values":
            eraser.drop_values(runs)
        else:
            eraser.drop_detail(runs, loss)
        setattr(pruned, loss, getattr(pruned, loss) + len(runs))
        if len(runs) == slice_runs:
            yield
    pruned.summaries = eraser.drop_summaries(_months_before(at, retention.summary_months))
    pruned.audit_entries = expire(store.audit, _months_before(at, 12 * retention.audit_years))


def in_sample(run: str, rate: float) -> bool:
    """Hashed, because ids from other tracers need not be random."""
    return int.from_bytes(hashlib.sha256(run.encode()).digest()[:8]) < rate * 2**64


def why_gone(run: StoredRun, retention: Retention) -> str | None:
    """Why a run shows no spans, for one that has none."""
    return {
        "sampled": f"Its detail was sampled out: after {retention.sample_after_hours:g} hours only "
        f"{retention.sample_rate * 100:g}% of the runs that went well and wrote nothing keep theirs.",
        "expired": f"Its detail has expired: it is kept for {retention.detail_days:g} days unless pinned.",
        "forgotten": "Its detail was erased by `backtrail forget`.",
    }.get(run.detail)


def _losses(store: Store, retention: Retention, at: datetime) -> Iterator[tuple[Loss, str]]:
    values_end, sampling, detail_end = (
        _hours_before(at, hours)
        for hours in (retention.vault_hours, retention.sample_after_hours, retention.detail_days * 24)
    )
    untriaged = {
        report.run for report in store.feedback() if report.verdict == "wrong" and not report.triaged_at
    }
    # A day's first runs stay among the holdings as long as any of that day, so each pass ranks them alike.
    good_runs: Counter[tuple[str, date]] = Counter()

    def is_chosen(trace: RetentionRow) -> bool:
        if trace.notable:
            return True
        day = (trace.agent, trace.stored_at.date())
        good_runs[day] += 1
        return good_runs[day] <= retention.keep_first_per_day or in_sample(trace.id, retention.sample_rate)

    for trace in store.eraser.retention_rows(max(values_end, sampling, detail_end)):
        chosen, held = trace.is_run and is_chosen(trace), trace.id in untriaged
        if trace.pinned:
            continue
        if trace.stored_at < detail_end:
            yield "expired", trace.id
        elif trace.stored_at < sampling and not chosen and not held:
            yield "sampled", trace.id
        elif trace.stored_at < values_end and trace.vault and not held:
            yield "values", trace.id


def _slices(losses: Iterator[tuple[Loss, str]], size: int) -> Iterator[tuple[Loss, list[str]]]:
    due: dict[Loss, list[str]] = defaultdict(list)
    for loss, run in losses:
        due[loss].append(run)
        if len(due[loss]) >= size:
            yield loss, due.pop(loss)
    yield from due.items()


def _hours_before(time: datetime, hours: float) -> datetime:
    return EPOCH + timedelta(seconds=max((time - EPOCH).total_seconds() - hours * 3600, 0))


def _months_before(time: datetime, months: int) -> datetime:
    year, month = divmod(max(time.year * 12 + time.month - 1 - months, 1970 * 12), 12)
    return time.replace(year=year, month=month + 1, day=min(time.day, monthrange(year, month + 1)[1]))
