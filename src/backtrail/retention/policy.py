"""Decides what is kept for how long, and deletes the rest. Age counts from when a run was stored."""

import hashlib
from calendar import SATURDAY, monthrange
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from datetime import date, datetime, timedelta
from typing import Literal, Protocol

from msgspec import Struct, msgpack

from backtrail.audit.chain import expire
from backtrail.settings import Retention
from backtrail.store.clock import StoreClock
from backtrail.store.interface import RetentionRow, Store, StoredRun
from backtrail.store.query import RunQuery
from backtrail.trace.counters import Signal
from backtrail.trace.times import EPOCH, now, to_us

# An agent's process waits longer than a server, so it never does this work where a server runs.
SERVER_INTERVAL = timedelta(minutes=30)
AGENT_INTERVAL = timedelta(hours=1)
WEEKDAY_HOURS = 48  # the default of `vault_hours` and `sample_after_hours`
_DAY_S = 86400
_CHECKPOINTS = "audit_checkpoints"
_SLICE_RUNS = 5000
_SCHEDULE, _LAST_PASS = "housekeeping", "aged_at"

Loss = Literal["values", "sampled", "expired", "other_traces"]


class Pruned(Struct):
    """Counts what a prune deleted."""

    values: int = 0  # whole values alone
    sampled: int = 0
    expired: int = 0
    other_traces: int = 0  # which held no run
    summaries: int = 0
    audit_entries: int = 0


class _Clock(Protocol):
    """Says how old things are."""

    def age(self, stored_at: datetime) -> timedelta: ...

    def candidates_before(self, hours: float) -> datetime:
        """Return a time such that whatever is this many hours old is stamped before it."""

    def stored_before(self, hours: float) -> datetime:
        """Return a time such that whatever is stamped before it is this many hours old."""

    def summaries_before(self, months: int) -> datetime:
        """Return a time such that whatever is stamped before it is this many months old."""

    def expire_audit(self, years: int) -> int:
        """Delete the audit entries that are this many years old, and return how many."""


class _StatedTime:
    """Takes a time that a person stated as the present, and believes every stored time."""

    def __init__(self, store: Store, at: datetime) -> None:
        self._store, self._at = store, at

    def age(self, stored_at: datetime) -> timedelta:
        return self._at - stored_at

    def candidates_before(self, hours: float) -> datetime:
        return EPOCH + timedelta(seconds=max(self._at.timestamp() - hours * 3600, 0))

    def stored_before(self, hours: float) -> datetime:
        return self.candidates_before(hours)

    def summaries_before(self, months: int) -> datetime:
        at = self._at
        year, month = divmod(max(at.year * 12 + at.month - 1 - months, 1970 * 12), 12)
        return at.replace(year=year, month=month + 1, day=min(at.day, monthrange(year, month + 1)[1]))

    def expire_audit(self, years: int) -> int:
        cutoff = to_us(self.summaries_before(12 * years))
        return expire(self._store.audit, lambda chained: chained.entry.entered_us < cutoff)


class _ElapsedTime:
    """Counts only the time that the store has seen pass: see `store/clock.py`."""

    def __init__(self, store: Store) -> None:
        self._store, self._ages = store, StoreClock(store).ages()

    def age(self, stored_at: datetime) -> timedelta:
        return self._ages.of(stored_at)

    def candidates_before(self, hours: float) -> datetime:
        return self._ages.any_older_before(hours * 3600)

    def stored_before(self, hours: float) -> datetime:
        return self._ages.all_older_before(hours * 3600)

    def summaries_before(self, months: int) -> datetime:
        return self._ages.all_older_before(_longest_seconds(months))

    def expire_audit(self, years: int) -> int:
        """Go by weekly checkpoints of the chains, since an entry's own times come from an agent's clock."""
        store, present = self._store, self._ages.store_time
        checkpoints = {float(at): item for at, item in store.kv_items(_CHECKPOINTS).items()}
        known: dict[str, int] = {}
        due: dict[str, int] = {}
        for at in sorted(checkpoints):
            lengths = msgpack.decode(checkpoints[at], type=dict[str, int])
            known |= lengths
            due |= lengths if at <= present - _longest_seconds(12 * years) else {}
        if present - max(checkpoints, default=0) >= 7 * _DAY_S and (
            grown := {
                head.chain: head.seq for head in store.audit.heads() if head.seq != known.get(head.chain)
            }
        ):
            store.kv_put(_CHECKPOINTS, f"{present:.0f}", msgpack.encode(grown))
        return expire(store.audit, lambda chained: chained.seq <= due.get(chained.chain, 0)) if due else 0


def _longest_seconds(months: int) -> float:
    """Return no less than the length of any this many consecutive months."""
    return (months * 365.25 / 12 + 3) * _DAY_S


def prune(store: Store, retention: Retention, at: datetime | None = None) -> Pruned:
    """Delete what is too old: as of `at` if that is given, and otherwise by the time that has passed."""
    pruned, clock = Pruned(), _StatedTime(store, at) if at else _ElapsedTime(store)
    deque(_prune_in_slices(store, retention, clock, pruned, _SLICE_RUNS), 0)
    store.eraser.compact()
    return pruned


def prune_when_due(store: Store, retention: Retention) -> None:
    deque(scheduled_pruning(store, retention, SERVER_INTERVAL), 0)


def scheduled_pruning(
    store: Store, retention: Retention, interval: timedelta, slice_runs: int = _SLICE_RUNS
) -> Iterator[None]:
    """Prune in slices, unless some process has within the interval. Stopping early leaves the rest due."""
    started, last = now(), store.kv_items(_SCHEDULE).get(_LAST_PASS)
    if last is None or abs(started - datetime.fromisoformat(last.decode())) >= interval:
        pruned = Pruned()
        yield from _prune_in_slices(store, retention, _ElapsedTime(store), pruned, slice_runs)
        if last or pruned != Pruned():  # a pass that was cut short may have deleted, and not compacted
            store.eraser.compact()
        store.kv_put(_SCHEDULE, _LAST_PASS, started.isoformat().encode())


def _prune_in_slices(
    store: Store, retention: Retention, clock: _Clock, pruned: Pruned, slice_runs: int
) -> Iterator[None]:
    """Delete and count in `pruned`, yielding where the caller may pause.

    What is left after the full slices is done in one go, or short-lived processes would never finish.
    """
    eraser = store.eraser
    for loss, runs in _slices(_losses(store, retention, clock), slice_runs):
        if loss == "values":
            eraser.drop_values(runs)
        else:
            eraser.drop_detail(runs, "expired" if loss == "expired" else "sampled")
        setattr(pruned, loss, getattr(pruned, loss) + len(runs))
        if len(runs) == slice_runs:
            yield
    pruned.summaries = eraser.drop_summaries(clock.summaries_before(retention.summary_months))
    store.known.expire(clock.stored_before(retention.detail_days * 24))
    pruned.audit_entries = clock.expire_audit(retention.audit_years)


def in_sample(run: str, rate: float) -> bool:
    """Return whether the sample holds this run. The id is hashed, as other tracers' ids may count up."""
    return int.from_bytes(hashlib.sha256(run.encode()).digest()[:8]) < rate * 2**64


def describe_hours(hours: float | None) -> str:
    return f"{WEEKDAY_HOURS} hours (weekends aside)" if hours is None else f"{hours:g} hours"


def why_gone(run: StoredRun, retention: Retention) -> str | None:
    """Return why a run's spans are gone, or None if they are kept."""
    return {
        "sampled": f"Its detail was sampled out: after {describe_hours(retention.sample_after_hours)} only "
        f"{retention.sample_rate * 100:g}% of the runs that went well and wrote nothing keep theirs.",
        "expired": f"Its detail has expired: it is kept for {retention.detail_days:g} days unless pinned.",
        "forgotten": "Its detail was erased by `backtrail forget`.",
    }.get(run.detail)


def _has_passed(hours: float | None, start: datetime, age: timedelta) -> bool:
    """Return whether `age` exceeds these clock hours or, for None, the default hours on weekdays (UTC)."""
    if hours is not None:
        return age.total_seconds() > hours * 3600
    left, at = timedelta(hours=WEEKDAY_HOURS), start
    while left:
        step = timedelta(days=1) - (at - EPOCH) % timedelta(days=1)
        if at.weekday() < SATURDAY:
            step = min(step, left)
            left -= step
        at += step
    return age > at - start


class _Kept:
    """Some reported runs, and the rest of their sessions."""

    def __init__(self, runs: set[str], session_of: Mapping[str, str | None]) -> None:
        self._runs, self._sessions = runs, set(filter(None, map(session_of.get, runs)))

    def __contains__(self, trace: RetentionRow) -> bool:
        return trace.id in self._runs or trace.session in self._sessions


class _Reported:
    """Finds the runs that reports of a wrong answer keep for longer."""

    def __init__(self, store: Store, retention: Retention, clock: _Clock) -> None:
        reports = [report for report in store.feedback() if report.verdict == "wrong"]
        wrong = store.runs(RunQuery(counted=Signal.WRONG.key(), with_detail=True, limit=0)) if reports else []
        session_of = {run.summary.id: run.summary.session for run in wrong}
        # An eval case is made from whole values, some time after its triage.
        self.whole = _Kept(
            {r.run for r in reports if not r.triaged_at or r.action == "eval_case"}, session_of
        )
        just_triaged = {
            r.run
            for r in reports
            if r.action == "eval_case"
            and r.triaged_at
            and not _has_passed(retention.vault_hours, r.triaged_at, clock.age(r.triaged_at))
        }
        self.just_triaged = _Kept(just_triaged, session_of)
        self.with_detail = _Kept({report.run for report in reports}, session_of)


def _losses(store: Store, retention: Retention, clock: _Clock) -> Iterator[tuple[Loss, str]]:
    reported = _Reported(store, retention, clock)
    # A day's first runs are listed for as long as any of that day, so each pass ranks them alike.
    good_runs: Counter[tuple[str, date]] = Counter()

    def is_chosen(trace: RetentionRow) -> bool:
        if trace.notable:
            return True
        day = (trace.agent, trace.stored_at.date())
        good_runs[day] += 1
        return good_runs[day] <= retention.keep_first_per_day or in_sample(trace.id, retention.sample_rate)

    limits = (retention.vault_hours, retention.sample_after_hours, retention.detail_days * 24)
    shortest = min(WEEKDAY_HOURS if hours is None else hours for hours in limits)
    for trace in store.eraser.retention_rows(clock.candidates_before(shortest)):
        chosen = (trace.is_run and is_chosen(trace)) or trace in reported.with_detail
        if trace.pinned or trace in reported.just_triaged:
            continue
        since = trace.stored_at, clock.age(trace.stored_at)
        if _has_passed(retention.detail_days * 24, *since):
            yield "expired" if trace.is_run else "other_traces", trace.id
        elif not chosen and _has_passed(retention.sample_after_hours, *since):
            yield "sampled" if trace.is_run else "other_traces", trace.id
        elif trace.vault and trace not in reported.whole and _has_passed(retention.vault_hours, *since):
            yield "values", trace.id


def _slices(losses: Iterator[tuple[Loss, str]], size: int) -> Iterator[tuple[Loss, list[str]]]:
    due: dict[Loss, list[str]] = defaultdict(list)
    for loss, run in losses:
        due[loss].append(run)
        if len(due[loss]) >= size:
            yield loss, due.pop(loss)
    yield from due.items()
