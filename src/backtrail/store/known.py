"""Works out which known values apply to a run, and which stored text may have been masked without them.

A run shares its known values with the other runs of its session. Their records together are its scope,
along with the scopes of the runs that started them, and the records of the runs that they started.
"""

import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from hashlib import blake2b
from typing import NamedTuple

from backtrail.store.interface import Batch, KnownRecord, RemaskingTables, RemaskTask

SESSION_RECORDS = 2000  # in a longer session, only the runs of the newest records are in scope
_GENERATIONS = 8  # of runs that started one another
# The runs that one caller has started share their values too, unless there are so many that each would
# have to load a record of all the others, as in a batch job.
SIBLINGS = 50
# Starts the session of a run whose values have expired. Its summary, comments and audit entries may still
# need masking, but a writer must not have to load a year's worth of such runs.
RETIRED = "~"
is_run_id = re.compile("[0-9a-f]{32}").fullmatch


class RunToRemask(NamedTuple):
    run: str
    records: frozenset[tuple[str, str]]  # the run and id of each
    sealed_too: bool


class Scopes:
    """Groups records by run and by session."""

    def __init__(self, records: Iterable[KnownRecord]) -> None:
        self._by_run: defaultdict[str, list[KnownRecord]] = defaultdict(list)
        self._by_session: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._parents: dict[str, str] = {}
        self._children: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._called: dict[str, list[str]] = {}
        self._values: dict[tuple[frozenset[str], str | None], list[KnownRecord]] = {}
        for record in records:
            if _names_a_parent(record):
                self._parents[record.run] = record.session
                self._children[record.session][record.run] = None
                continue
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

    def callers(self, run: str) -> list[str]:
        """Return the run that started this one, the run that started that, and so on."""
        found = [run]
        while (parent := self._parents.get(found[-1])) and parent not in found:
            found.append(parent)
        return found[1:]

    def called(self, run: str) -> list[str]:
        """Return the runs that this one has started, those that they have started, and so on."""
        if run not in self._called:
            found, waiting = {run: None}, [run]
            while waiting:
                new = [child for child in self._children.get(waiting.pop(), ()) if child not in found]
                found |= dict.fromkeys(new)
                waiting += new
            self._called[run] = list(found)[1:]
        return self._called[run]

    def found_by(self, runs: Iterable[str]) -> list[KnownRecord]:
        """Return the records of these runs that hold values."""
        return [record for run in runs for record in self.own(run) if record.holds != "nothing"]

    def sources(self, run: str, session: str = "", parent: str | None = None) -> list[str]:
        """Return the runs whose values apply to this one: its session, its callers', and their callees."""
        own = dict.fromkeys(self.runs(run, session))
        found = own.copy()
        waiting = [parent, *map(self._parents.get, found)]
        while waiting:
            if (ancestor := waiting.pop()) and ancestor not in found:
                found |= dict.fromkeys(runs := self.runs(ancestor))
                waiting += map(self._parents.get, runs)
        for caller in found.keys() & self._children.keys():
            if caller in own or len(self.called(caller)) <= SIBLINGS:
                found |= dict.fromkeys(self.called(caller))
        return list(found)

    def values(self, run: str, session: str = "", parent: str | None = None) -> list[KnownRecord]:
        """Return the records in the run's scope that hold values."""
        sessions = frozenset(filter(None, (session, *(record.session for record in self.own(run)))))
        # The runs of a session have one scope, unless they have relatives of their own.
        is_like_the_rest = sessions and run not in self._parents and run not in self._children
        if is_like_the_rest and all(record.session for record in self.own(run)):
            if (sessions, parent) not in self._values:
                self._values[sessions, parent] = self.found_by(self.sources(run, session, parent))
            return self._values[sessions, parent]
        return self.found_by(self.sources(run, session, parent))


def _names_a_parent(record: KnownRecord) -> bool:
    """Return whether the record has the id of its run's parent in place of a session's shorter hash."""
    return bool(is_run_id(record.session))


def _sessions_of(records: Iterable[KnownRecord]) -> set[str]:
    return {record.session for record in records if record.session and not _names_a_parent(record)}


def _records_of(store: RemaskingTables, runs: Collection[str]) -> list[KnownRecord]:
    records = store.records(runs)
    for record in records:
        record.session = record.session.removeprefix(RETIRED)
    return records


def records_in_scope(
    store: RemaskingTables, runs: Collection[str], sessions: Collection[str] = (), *, retired: int = 0
) -> list[KnownRecord]:
    """Return the records, without blobs, of these sessions and of these runs' scopes.

    They include up to `retired` records of each session's expired runs.
    """
    found: list[KnownRecord] = []
    read: set[str] = set()
    for _ in range(_GENERATIONS):
        records = _records_of(store, runs)
        read.update(runs)
        if named := {*sessions, *_sessions_of(records)}:
            expired = store.runs_in([RETIRED + session for session in named], retired) if retired else ()
            others = {*store.runs_in(named, SESSION_RECORDS), *expired} - read
            records = _records_of(store, others) + records
            read |= others
        found = records + found
        runs, sessions = {record.session for record in records if _names_a_parent(record)} - read, ()
        if not runs:
            break
    callers = read
    for _ in range(_GENERATIONS):
        if not (callers := set(store.runs_in(callers, SESSION_RECORDS)) - read):
            break
        found += store.records(callers)
        read = read | callers
    return found


def _descendants(store: RemaskingTables, runs: Collection[str]) -> set[str]:
    """Return the runs that these have started, the rest of their sessions, and so on."""
    found = set(runs)
    newest = set(runs)
    for _ in range(_GENERATIONS):
        if not (children := set(store.runs_in(newest, SESSION_RECORDS)) - found):
            break
        newest = children.union(store.runs_in(_sessions_of(store.records(children)), SESSION_RECORDS)) - found
        found |= newest
    return found.difference(runs)


def load_records(
    store: RemaskingTables, runs: Collection[str], sessions: Collection[str] = (), have: Collection[str] = ()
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


def tasks_after(batch: Batch, store: RemaskingTables) -> list[RemaskTask]:
    """Return what must be masked again, now that this batch is stored.

    Every writer calls this after its write. So of two that race, at least one sees what the other wrote.
    """
    commented = {report.run for report in batch.feedback if report.texts}
    extended = {record.run for record in batch.known}
    runs = {*(part.id for part in batch.runs), *commented, *extended}
    has_news = any(record.holds != "nothing" for record in batch.known)
    scopes = Scopes(records_in_scope(store, runs, retired=int(has_news)))  # one shows that there is old text
    # Text from a writer that lacked some of the values. A comment may even have come before its run.
    with_values = {run for run in commented | extended if scopes.values(run)}
    if others := with_values - commented:
        commented |= {report.run for report in store.commented(others)}
    tasks = [_task(run, [], whole_session=False) for run in commented & with_values]
    for part in batch.runs:
        values = scopes.values(part.id)
        if values and part.masked_with != fingerprint(record.id for record in values):
            tasks.append(_task(part.id, values, whole_session=False))
    return [*tasks, *_tasks_for_earlier_text(batch.known, scopes, store)]


def _tasks_for_earlier_text(
    records: Collection[KnownRecord], scopes: Scopes, store: RemaskingTables
) -> Iterator[RemaskTask]:
    """Yield tasks for text that came before these values, or before its run's session or caller was known."""
    arrived = {record.id for record in records}
    gained: list[KnownRecord] = []
    callers: set[str] = set()
    for run in {record.run for record in records}:
        own = scopes.own(run)
        joins = len({record.session for record in own}) > 1
        is_newly_linked = joins or all(record.id in arrived for record in own)
        if joins and (values := scopes.values(run)):
            yield _task(run, values, whole_session=False)
        found = scopes.found_by([run, *scopes.called(run)] if is_newly_linked else [run])
        new = [record for record in found if is_newly_linked or record.id in arrived]
        if new and any(r.id not in arrived for other in scopes.runs(run) for r in scopes.own(other)):
            yield _task(run, new, whole_session=True)
        for caller in scopes.callers(run) if new else ():
            if scopes.own(caller):
                yield _task(caller, new, whole_session=True)
            if len(scopes.called(caller)) <= SIBLINGS:
                callers.update(scopes.runs(caller))
        if passed_on := scopes.values(run) if is_newly_linked else new:
            gained += passed_on
            callers.update(scopes.runs(run))
    # Text of the runs that those have started.
    for run in _descendants(store, callers) if callers else ():
        yield _task(run, gained, whole_session=False)


def _task(run: str, values: list[KnownRecord], *, whole_session: bool) -> RemaskTask:
    sealed_too = any(record.holds == "withheld" for record in values)
    return new_task(run, whole_session=whole_session, sealed_too=sealed_too)


def new_task(run: str, *, whole_session: bool, sealed_too: bool) -> RemaskTask:
    return RemaskTask(run, whole_session, sealed_too, secrets.randbits(48))


def work_of(tasks: Collection[RemaskTask], store: RemaskingTables) -> list[RunToRemask]:
    """Return each run that these tasks concern, once, with only the values that it may have missed."""
    scopes = Scopes(records_in_scope(store, {task.run for task in tasks}, retired=SESSION_RECORDS))
    by_session: defaultdict[frozenset[str], list[RemaskTask]] = defaultdict(list)
    sessions = {run: frozenset(scopes.runs(run)) for run in {task.run for task in tasks}}
    for task in tasks:
        by_session[sessions[task.run]].append(task)
    work: dict[str, RunToRemask] = {}

    def add(runs: Iterable[str], sources: Iterable[str], sealed_too: bool) -> None:
        records = frozenset((record.run, record.id) for record in scopes.found_by(sources))
        for run in runs:
            if other := work.get(run):
                work[run] = RunToRemask(run, records | other.records, sealed_too or other.sealed_too)
            else:
                work[run] = RunToRemask(run, records, sealed_too)

    for runs, own in by_session.items():
        if news := [task for task in own if task.whole_session]:
            finders = {finder for task in news for finder in (task.run, *scopes.called(task.run))}
            called = (callee for run in runs for callee in scopes.called(run))  # expired ones have no task
            add({*runs, *called}, finders, any(task.sealed_too for task in news))
        if stale := [task for task in own if not task.whole_session]:
            sources = scopes.sources(stale[0].run)
            add({task.run for task in stale}, sources, any(task.sealed_too for task in stale))
    return list(work.values())
