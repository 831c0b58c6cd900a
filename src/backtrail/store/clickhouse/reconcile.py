"""Bringing runs' rows up to their facts, on any number of servers at once.

A late root changes a run's time, and so the place of its row. A place is therefore entered as a fact first,
and a row is written only from facts that include its place. Whoever knows more has then seen that place too,
and voids it under a higher revision: no run is ever listed or counted twice.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import cache
from hashlib import blake2b

from msgspec import structs

from backtrail.errors import StoreUnavailable
from backtrail.store.clickhouse.chunks import read_spans, stored_arrivals
from backtrail.store.clickhouse.database import ClickHouseDatabase, slices
from backtrail.store.clickhouse.events import RunEvent, RunEvents, add_events, read_many_events
from backtrail.store.clickhouse.feedback import feedback_on
from backtrail.store.clickhouse.jobs import Changes, Job, JobKind, change_jobs, changing, closing, open_jobs
from backtrail.store.clickhouse.rollups import note_changes
from backtrail.store.clickhouse.rows import ComputedSummary, RunRow, make_row, read_rows
from backtrail.store.liveness import has_died, process_of, this_process
from backtrail.trace.records import Feedback, Summary
from backtrail.trace.run_metrics import RunMetrics, run_metrics, with_feedback
from backtrail.trace.times import from_us, now, to_us

_ROUNDS = 20  # two do, unless other servers keep moving the same run
_WRITE_TIME = timedelta(minutes=1)  # taking over a write that is merely slow does no harm


def reconcile(
    database: ClickHouseDatabase, runs: Iterable[str], known: Mapping[str, ComputedSummary] | None = None
) -> Changes:
    """Call it within `changing`, and leave the chores that it returns. `known` saves reading spans back."""
    settling, waiting = _Reconciler(database, dict(known or {})), list(runs)
    for _ in range(_ROUNDS):
        if not (waiting := settling.round(waiting)):
            return settling.finish()
    raise StoreUnavailable(f"Too many servers are changing the run {waiting[0]} at once. Try again.")


def amend(
    database: ClickHouseDatabase, runs: Iterable[str], decide: Callable[[RunEvents], list[RunEvent]]
) -> None:
    """Adds the facts that `decide` gives for each stored run, and brings those runs' rows up to them."""
    for some in slices(runs):
        ledgers = read_many_events(database, some).values()
        facts = [fact for ledger in ledgers if ledger.arrivals for fact in decide(ledger)]
        changed = {fact.run for fact in facts}
        with changing(database, changed) as left:
            add_events(database, facts)
            left += reconcile(database, changed)


def catch_up(database: ClickHouseDatabase, silence: timedelta) -> None:
    """Finishes writes that were cut short, and settles runs that lag behind or have fallen silent."""
    for _ in range(2):  # a run that has caught up may turn out to be silent
        if not (due := _due(database, silence)):
            return
        _do_all(database, due)


def finish_writes(database: ClickHouseDatabase) -> None:
    """Without waiting to see whether their writers do."""
    _do_all(database, open_jobs(database, "job = 'write'"))


def _do_all(database: ClickHouseDatabase, due: Mapping[Job, int]) -> None:
    for some in slices(due):
        _do(database, {chore: due[chore] for chore in some})


def _due(database: ClickHouseDatabase, silence: timedelta) -> dict[Job, int]:
    started = now()
    limits = {"write": to_us(started - _WRITE_TIME), "running": to_us(started - silence)}
    chores = open_jobs(
        database,
        "job IN ('behind', 'write', 'running') AND (job = 'behind' OR startsWith(process, :host) "
        "OR time < if(job = 'write', :write, :running))",
        host=this_process().partition(":")[0],
        **limits,
    )
    died = cache(has_died)
    return {
        chore: times
        for chore, times in chores.items()
        if chore.job == "behind" or chore.time < limits[chore.job] or died(chore.process)
    }


def _do(database: ClickHouseDatabase, due: Mapping[Job, int]) -> None:
    chores = [chore for chore, times in due.items() if times > 0]
    cut_short = {chore.run for chore in chores if chore.job == "write"}
    add_events(database, stored_arrivals(database, cut_short))  # or no ageing would ever find their chunks
    ledgers = read_many_events(database, (chore.run for chore in chores))
    facts = []
    for chore in chores:
        ledger = ledgers[chore.run]
        if ledger.arrivals and chore.job == "write":
            facts.append(ledger.touch())
        elif ledger.arrivals and chore.job == "running" and chore.time == ledger.seen_at:
            facts.append(ledger.next("silent", str(len(ledger.arrivals))))
    add_events(database, facts)
    left = reconcile(database, ledgers)
    # A chore that is being closed here must not be closed once more on top of that.
    left = [(chore, times) for chore, times in left if times > 0 or chore not in due]
    change_jobs(database, left + closing(due))


class _Reconciler:
    def __init__(self, database: ClickHouseDatabase, bases: dict[str, ComputedSummary]) -> None:
        self._database = database
        self._bases = bases
        self._stored: dict[str, RunRow] = {}
        self._ready: list[RunEvents] = []
        self._touched: list[int] = []
        self._incomplete: set[str] = set()

    def round(self, runs: list[str]) -> list[str]:
        """Returns the runs that need another."""
        ledgers = [ledger for ledger in read_many_events(self._database, runs).values() if ledger.arrivals]
        self._stored |= read_rows(self._database, (each for each in ledgers if not self._fits(each)))
        ledgers = [ledger for ledger in ledgers if not self._is_overtaken(ledger)]
        self._work_out([ledger for ledger in ledgers if not self._fits(ledger)])
        again, places = [], []
        for ledger in ledgers:
            if not self._fits(ledger):
                again.append(ledger.run)
            elif (place := self._bases[ledger.run].place(ledger.stored_at)) in ledger.places:
                self._ready.append(ledger)
            else:
                again.append(ledger.run)
                places.append(RunEvent(ledger.run, "place", place))
        add_events(self._database, places)
        return again

    def finish(self) -> Changes:
        reports = feedback_on(self._database, (ledger.run for ledger in self._ready))
        rows: list[RunRow] = []
        chores: Changes = []
        for ledger in self._ready:
            basis = self._bases[ledger.run]
            final = basis.digest and _finished(basis.digest, ledger, reports[ledger.run])
            row = make_row(ledger, basis._replace(digest=final))
            rows += [
                row if place == row.at and not ledger.gone else RunRow(place, ledger.run, ledger.revision)
                for place in ledger.places
            ]
            chores += _watching(self._stored.get(ledger.run), row) + _sweeping(ledger)
        self._database.insert("runs", RunRow._fields, rows)
        note_changes(self._database, self._touched + [row.at for row in rows])
        return chores

    def _is_overtaken(self, ledger: RunEvents) -> bool:
        """Another server wrote a newer row. It may not have told the rollups yet, so that is still done."""
        stored = self._stored.get(ledger.run)
        if overtaken := stored is not None and stored.revision > ledger.revision:
            self._touched += {*ledger.places, self._stored[ledger.run].at}
        return overtaken

    def _fits(self, ledger: RunEvents) -> bool:
        basis = self._bases.get(ledger.run)
        if basis is None or basis.arrivals != len(ledger.arrivals):
            return False
        return not (ledger.silent and basis.digest and basis.digest.summary.stop == "running")

    def _work_out(self, ledgers: list[RunEvents]) -> None:
        for ledger in ledgers:
            if stored := self._stored.get(ledger.run):
                covered = stored.arrivals if stored.detail == "kept" else len(ledger.arrivals)
                self._bases[ledger.run] = ComputedSummary(covered, stored.digest, stored.process)
            if ledger.gone:
                self._bases[ledger.run] = ComputedSummary(len(ledger.arrivals), None, "")
        unknown = {ledger.run: ledger for ledger in ledgers if not self._fits(ledger)}
        found, incomplete = read_spans(self._database, list(unknown.values()))
        # Chunks that a sweep has just taken leave a frozen row, which the next round finds. Only if they are
        # missing then too were they lost, as to a power cut, and what is left must do.
        doubtful, self._incomplete = incomplete - self._incomplete, self._incomplete | incomplete
        for run in found.keys() - doubtful:
            ledger, spans = unknown[run], found[run]
            worked = run_metrics(spans, from_us(ledger.stored_at), silent=ledger.silent)
            self._bases[run] = ComputedSummary(len(ledger.arrivals), worked, process_of(spans))


def erasable(summary: Summary) -> set[str]:
    """Names the personal fields that a summary has. A tag's name may itself be what is forgotten."""
    named = {name for name in ("user", "session") if getattr(summary, name) is not None}
    return named | set(map(_tag_field, summary.tags))


def _tag_field(name: str) -> str:
    return blake2b(name.encode(), digest_size=4).hexdigest()


def _finished(run: RunMetrics, ledger: RunEvents, reports: list[Feedback]) -> RunMetrics:
    summary = run.summary
    if ledger.detail != "kept":
        summary = structs.replace(summary, question=None)
    if erased := ledger.keys("scrub"):
        tags = {name: tag for name, tag in summary.tags.items() if _tag_field(name) not in erased}
        summary = structs.replace(summary, tags=tags, **{n: None for n in ("user", "session") if n in erased})
    run = RunMetrics(summary, run.tally)
    return with_feedback(run, reports) if reports else run


def _watching(old: RunRow | None, new: RunRow) -> Changes:
    """Only a higher revision closes a watch, and it opens its own if one is still needed."""
    rows = [(old, -1)] if old and old.revision < new.revision else []
    return [
        (Job("running", row.run, row.seen_at, row.revision, row.process), times)
        for row, times in (*rows, (new, +1))
        if row.stop == "running"
    ]


def _sweeping(ledger: RunEvents) -> Changes:
    frozen = ledger.detail != "kept"
    jobs: dict[JobKind, bool] = {
        "values": not ledger.vault,
        "spans": frozen,
        "rows": frozen or bool(ledger.keys("scrub")),
        "feedback": ledger.gone,
        "run": ledger.gone,
    }
    return [(Job(job, ledger.run, ledger.stored_at, ledger.revision), 1) for job in jobs if jobs[job]]
