"""Works out which known values apply to a run, and which stored text may have been masked without them.

A run shares its known values with the other runs of its session. Their records together are its scope.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable
from hashlib import blake2b
from typing import NamedTuple

from backtrail.store.interface import Batch, KnownRecord, KnownStore, RemaskTask

SESSION_RECORDS = 2000  # in a longer session, only the runs of the newest records are in scope


class RunToRemask(NamedTuple):
    run: str
    records: frozenset[tuple[str, str]]  # the run and id of each
    sealed_too: bool


class Scopes:
    """Groups records by run and by session."""

    def __init__(self, records: Iterable[KnownRecord]) -> None:
        self._by_run: defaultdict[str, list[KnownRecord]] = defaultdict(list)
        self._by_session: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for record in records:
            self._by_run[record.run].append(record)
            if record.session:
                self._by_session[record.session][record.run] = None

    def own(self, run: str) -> list[KnownRecord]:
        return self._by_run.get(run, [])

    def runs(self, run: str, session: str = "") -> list[str]:
        """Return this run and the other runs of its session."""
        sessions = {session, *(record.session for record in self.own(run))}
        return list(
            {other: None for each in sessions for other in self._by_session.get(each, ())} | {run: None}
        )

    def values(self, run: str, session: str = "") -> list[KnownRecord]:
        """Return the records in the run's scope that hold values."""
        return [r for other in self.runs(run, session) for r in self.own(other) if r.holds != "nothing"]


def records_in_scope(
    store: KnownStore, runs: Collection[str], sessions: Collection[str] = ()
) -> list[KnownRecord]:
    """Return the records, without blobs, of these runs and sessions and of the runs' own sessions."""
    records = store.records(runs)
    if named := {*sessions, *(record.session for record in records)} - {""}:
        return store.records(set(store.runs_in(named, SESSION_RECORDS)).difference(runs)) + records
    return records


def load_records(
    store: KnownStore, runs: Collection[str], sessions: Collection[str] = (), have: Collection[str] = ()
) -> list[KnownRecord]:
    """Like `records_in_scope`, with the blobs of all records but those whose ids the caller has."""
    records, had = records_in_scope(store, runs, sessions), set(have)
    wanted = [record for record in records if record.holds != "nothing" and record.id not in had]
    whole = {record.id: record for record in store.blobs(wanted)} if wanted else {}
    return [whole.get(record.id, record) for record in records]


def fingerprint(ids: Iterable[str]) -> str:
    """Return a short hash of a set of records with values, or an empty string for none."""
    joined = "".join(sorted(ids))
    return joined and blake2b(joined.encode(), digest_size=8).hexdigest()


def tasks_after(batch: Batch, store: KnownStore) -> list[RemaskTask]:
    """Return what must be masked again, now that this batch is stored.

    Every writer calls this after its write. So of two that race, at least one sees what the other wrote.
    """
    commented = {report.run for report in batch.feedback if report.comment}
    extended = {record.run for record in batch.known}
    scopes = Scopes(records_in_scope(store, {*(part.id for part in batch.runs), *commented, *extended}))
    tasks = []

    def add(run: str, values: list[KnownRecord], *, whole_session: bool) -> None:
        sealed_too = any(record.holds == "withheld" for record in values)
        tasks.append(RemaskTask(run, whole_session, sealed_too, secrets.randbits(48)))

    # Text that came in this batch, from a writer that lacked some of the values.
    for part in batch.runs:
        values = scopes.values(part.id)
        if values and part.masked_with != fingerprint(record.id for record in values):
            add(part.id, values, whole_session=False)
    for run in commented:
        if scopes.values(run):
            add(run, [], whole_session=False)
    # Text that came before this batch's values, or before its run was known to be in the session.
    arrived = {record.id for record in batch.known}
    for run in extended:
        own = scopes.own(run)
        joins = len({record.session for record in own}) > 1
        if joins and (values := scopes.values(run)):
            add(run, values, whole_session=False)
        new = [record for record in own if record.holds != "nothing" and (joins or record.id in arrived)]
        if new and any(r.id not in arrived for other in scopes.runs(run) for r in scopes.own(other)):
            add(run, new, whole_session=True)
    return tasks


def work_of(tasks: Collection[RemaskTask], store: KnownStore) -> list[RunToRemask]:
    """Return each run that these tasks concern, once, with only the values that it may have missed."""
    scopes = Scopes(records_in_scope(store, {task.run for task in tasks}))
    by_session: defaultdict[frozenset[str], list[RemaskTask]] = defaultdict(list)
    sessions = {run: frozenset(scopes.runs(run)) for run in {task.run for task in tasks}}
    for task in tasks:
        by_session[sessions[task.run]].append(task)
    work: dict[str, RunToRemask] = {}

    def add(runs: Iterable[str], sources: Iterable[str], sealed_too: bool) -> None:
        values = (record for source in sources for record in scopes.own(source) if record.holds != "nothing")
        records = frozenset((record.run, record.id) for record in values)
        for run in runs:
            if other := work.get(run):
                work[run] = RunToRemask(run, records | other.records, sealed_too or other.sealed_too)
            else:
                work[run] = RunToRemask(run, records, sealed_too)

    for runs, own in by_session.items():
        if news := [task for task in own if task.whole_session]:
            add(runs, {task.run for task in news}, any(task.sealed_too for task in news))
        if stale := [task for task in own if not task.whole_session]:
            add({task.run for task in stale}, runs, any(task.sealed_too for task in stale))
    return list(work.values())
