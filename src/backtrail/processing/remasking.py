"""Masks stored text again when a private value in it becomes known, and removes the old bytes from the disk.

A value is often recognised only after a first mention of it has been stored. Each write therefore leaves a
task in the store for what it has made stale, and whichever process gets to a task first carries it out.
"""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from msgspec import structs

from backtrail.audit.corrections import correct_entries
from backtrail.audit.entries import Entry
from backtrail.audit.terms import handle_terms
from backtrail.cache import LRUCache
from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.native import network_lock, sleep, start_thread
from backtrail.privacy.known_values import KnownValues
from backtrail.processing.known_records import RecordCipher
from backtrail.processing.stored_text import StoredText
from backtrail.processing.unreadable_entries import exposed_arguments, exposed_entries
from backtrail.processing.value_sealer import ValueSealer
from backtrail.processing.vault import corrected_entries
from backtrail.store.codec import decompress
from backtrail.store.interface import Batch, KnownRecord, RemaskableStore, RemaskTask, Sealed
from backtrail.store.known import RunToRemask, load_records, new_task, tasks_after, work_of
from backtrail.trace.records import Feedback, Span
from backtrail.trace.values import decode, encode

if TYPE_CHECKING:
    from backtrail.privacy.keys import Keys
    from backtrail.privacy.masker import Masker

_DELAY_S, _LONGEST_DELAY_S = 3.0, 30.0
_SHARE_OF_TIME = 0.1  # that passes may take while nobody waits for them
_MOST_CREDIT_S = 1.0
_RUNS_AT_ONCE, _EDITORS = 200, 16
_CHECKED_ENTRIES, _RECORD_KEYS = 100_000, 100


class Remasker:
    """A store as a `MaskingSink`.

    A pass runs on `catch_up`, when a run ends unless passes have lately taken their share of the time, and
    otherwise within half a minute.
    """

    def __init__(self, store: RemaskableStore, keys: "Keys", masker: Callable[[], "Masker"]) -> None:
        self._store, self._keys, self._masker = store, keys, masker
        self._lock = network_lock()
        self._timer_pid: int | None = None  # a fork does not inherit the thread
        self._waiting = self._closed = self._keeps_to_own = False
        self._own_tasks: set[int] = set()  # their nonces
        self._credit_s, self._credited_at = _MOST_CREDIT_S, time.monotonic()
        self._record_keys: deque[bytes] = deque(maxlen=_RECORD_KEYS)
        # The vault entries that an agent has corrected itself, by the record of what it took out of them.
        self._checked: LRUCache[str, set[tuple[str, str]]] = LRUCache(_CHECKED_ENTRIES)

    def keep_to_own_tasks(self) -> None:
        """Leave other processes' tasks to them, unless `catch_up` is told to adopt them.

        Without the vault key, only the process that sealed an entry can correct it. Any other empties it.
        """
        self._keeps_to_own = True

    def write_under(self, record_key: bytes, batch: Batch) -> None:
        """Write for an agent that may have a hash key of its own, given the key to its known values.

        That key is never stored, so the masking is finished before the agent is answered.
        """
        if record_key == self._cipher.key:
            self.write(batch)
            return
        with self._lock:
            if record_key not in self._record_keys:
                self._record_keys.appendleft(record_key)
                self._cipher = RecordCipher(self._keys, self._record_keys)
        self.write(batch)
        if not self.catch_up():
            raise StoreUnavailable("The store is unavailable, so earlier text is not masked yet.")

    def write(self, batch: Batch) -> None:
        self._store.write(batch)
        spans = (span for part in batch.runs for span in part.spans)
        ends = bool(batch.feedback) or any(span.parent is None and span.status != "open" for span in spans)
        self._after_write(batch, urgent=ends)

    def _after_write(self, batch: Batch, *, urgent: bool) -> None:
        store = self._store
        resealed = self._reseal(batch) if batch.resealed else []
        if tasks := resealed + tasks_after(batch, store.known):
            store.known.add_tasks(tasks)
            self._own_tasks.update([task.nonce for task in tasks])
            self._waiting = True
        if self._waiting:
            if urgent and self._credit() > 0 and not self._lock.locked():
                self.catch_up()
            else:
                self._schedule()

    def _reseal(self, batch: Batch) -> list[RemaskTask]:
        """Store an agent's corrected entries, which may still hold what another host has just found."""
        runs = {entry.run for entry in batch.resealed}
        emptied = {(each.run, each.id) for run in runs for each in self._store.sealed(run) if not each.blob}
        self._store.known.reseal([each for each in batch.resealed if (each.run, each.id) not in emptied])
        entries = (*batch.resealed, *(entry for part in batch.runs for entry in part.sealed))
        checked = {(entry.run, entry.id) for entry in entries}
        for record in batch.known:
            self._checked.put(record.id, checked, len(checked))
        readable = {each.run for each in batch.resealed if self._keys.can_reopen("vault", each.blob)}
        return [new_task(run, whole_session=False, sealed_too=True) for run in readable]

    def holds(self, run: str, sealed_id: str) -> bool:
        return self._store.holds(run, sealed_id)

    def known_records(
        self, runs: Collection[str], sessions: Collection[str], have: Collection[str]
    ) -> list[KnownRecord]:
        return load_records(self._store.known, runs, sessions, have)

    def catch_up(self, *, adopt: bool = False) -> bool:
        """Carry out all tasks, whichever process left them. Returns False while the store is unavailable."""
        with self._lock:
            started, self._waiting = time.monotonic(), False
            try:
                own, stored = self._own_tasks.copy(), self._store.known.tasks()
                if adopt or not self._keeps_to_own:
                    own.update([task.nonce for task in stored])
                    self._own_tasks |= own  # in case this pass fails
                if tasks := [task for task in stored if task.nonce in own]:
                    self._run(tasks)
                    self._store.known.finish(tasks)
                self._own_tasks -= own  # including those that another process has finished
            except StoreUnavailable:
                self._waiting = True
                self._schedule()
                return False
            finally:
                self._credit_s -= time.monotonic() - started
            return True

    def finish_runs(self, runs: Collection[str], *, erase: bool) -> None:
        """Mask these runs' own earlier text now, if a pass has been put off. Their sessions wait for that.

        `erase` also removes the old bytes from the disk.
        """
        if not (runs and (self._waiting or self._lock.locked())):
            return
        with self._lock:
            if tasks := [task for task in self._store.known.tasks() if task.run in runs]:
                self._run(tasks, only=runs)
                if erase:
                    self._store.known.finish([])

    def close(self) -> None:
        if self._waiting:
            self.catch_up()
        with self._lock:  # waits for the timer's pass, since the store is closed next
            self._closed = True

    def _credit(self) -> float:
        """Return how many seconds a pass may take now."""
        now = time.monotonic()
        earned, self._credited_at = (now - self._credited_at) * _SHARE_OF_TIME, now
        self._credit_s = min(self._credit_s + earned, _MOST_CREDIT_S)
        return self._credit_s

    def _schedule(self) -> None:
        if not (self._closed or self._timer_pid == os.getpid()):
            delay = min(max(-self._credit() / _SHARE_OF_TIME, _DELAY_S), _LONGEST_DELAY_S)
            self._timer_pid = os.getpid()
            try:
                start_thread(self._catch_up_after, delay)
            except RuntimeError:  # the interpreter is exiting, and `close` follows
                self._timer_pid = None

    def _catch_up_after(self, seconds: float) -> None:
        sleep(seconds)
        self._timer_pid = None
        if self._waiting and not self._closed:
            self.catch_up()

    @cached_property
    def _cipher(self) -> RecordCipher:
        return RecordCipher(self._keys)

    def _run(self, tasks: Sequence[RemaskTask], only: Collection[str] | None = None) -> None:
        @lru_cache(maxsize=_EDITORS)
        def editor_for(records: frozenset[tuple[str, str]]) -> StoredText:
            blobs = self._store.known.blobs([KnownRecord(*record) for record in records])
            return StoredText(self._masker(), self._cipher.load(blobs, KnownValues()))

        work = [each for each in work_of(tasks, self._store.known) if only is None or each.run in only]
        # This comes first, since the stored text shows which entries are affected only until it is masked.
        for records, runs in _sealed_by_records(work).items():
            checked = {entry for _, record in records for entry in self._checked.peek(record) or ()}
            editor = editor_for(records)
            self._give_up(exposed_entries(self._store, self._keys, runs, editor, checked, self._cipher))
        for start in range(0, len(work), _RUNS_AT_ONCE):
            some = work[start : start + _RUNS_AT_ONCE]
            editors = {each.run: editor_for(each.records) for each in some}
            self._remask(editors, {each.run for each in some if each.sealed_too})

    def _give_up(self, exposed: Sequence[Sealed]) -> None:
        if entries := [structs.replace(entry, blob=self._given_up(entry.blob)) for entry in exposed]:
            self._store.known.reseal(entries)
        if emptied := sum(not entry.blob for entry in entries):
            self._store.write(Batch(losses={"values_held_a_credential": emptied}))

    def _given_up(self, blob: bytes) -> bytes:
        """Return what becomes of a blob that holds a credential and cannot be opened here."""
        return b""

    def _remask(self, editors: Mapping[str, StoredText], sealed_too: set[str]) -> None:
        store = self._store
        without_spans = dict(editors)

        def edit(run: str, spans: list[Span]) -> tuple[list[Span], set[str]] | None:
            without_spans.pop(run, None)
            return editors[run].spans(spans)

        store.known.rewrite({run: partial(edit, run) for run in editors})
        self._remask_summaries(without_spans)
        self._remask_comments(editors)
        entries = (
            corrected_entries(store.sealed(run), self._keys, editors[run].withhold) for run in sealed_too
        )
        if corrected := [entry for of_run in entries for entry in of_run]:
            store.known.reseal(corrected)
        exposed = exposed_arguments(
            store.audit, self._keys, {run: editors[run] for run in sealed_too}, self._cipher
        )

        def correct(entry: Entry) -> Entry:
            if entry.sealed in exposed:
                entry = structs.replace(entry, sealed=self._given_up(entry.sealed))
            return _corrected(entry, editors[entry.run], self._keys, entry.run in sealed_too)

        correct_entries(store.audit, editors, correct)
        if failures := sum(editor.take_failures() for editor in editors.values()):
            store.write(Batch(losses={"values_masking_failed": failures}))

    def _remask_summaries(self, editors: Mapping[str, StoredText]) -> None:
        """Mask the summaries of runs that have no spans. Only a store has any."""

    def _remask_comments(self, editors: Mapping[str, StoredText]) -> None:
        reports = self._store.known.commented(editors)
        masked = (editors[report.run].feedback(report) for report in reports)
        if changed := [report for report in masked if report not in reports]:
            self._replace_reports(changed)

    def _replace_reports(self, reports: list[Feedback]) -> None:
        self._store.write(Batch(feedback=reports))


def _corrected(entry: Entry, editor: StoredText, keys: "Keys", sealed_too: bool) -> Entry:
    line = decode(entry.line or "{}")
    masked, handles = editor.record(line)
    if masked != line:
        terms = sorted({*entry.terms, *handle_terms(handles)})
        entry = structs.replace(entry, line=encode(masked).decode(), terms=terms)
    if sealed_too and entry.sealed:
        with suppress(BacktrailError):  # this host cannot open it
            arguments = decompress(keys.reopen("audit", entry.sealed))
            if (withheld := editor.withhold(arguments)) != arguments:
                sealed = ValueSealer(keys, "audit").seal(withheld, [withheld])
                entry = structs.replace(entry, sealed=sealed)
    return entry


def _sealed_by_records(work: Sequence[RunToRemask]) -> dict[frozenset[tuple[str, str]], list[str]]:
    runs = defaultdict(list)
    for each in work:
        if each.sealed_too:
            runs[each.records].append(each.run)
    return runs
