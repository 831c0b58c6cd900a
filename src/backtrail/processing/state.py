"""Holds what the pipeline needs to know about a run from one batch to the next.

All of it is bounded in bytes. Evicting a run loses no masking, because its known values are in the store too.
"""

from collections import deque
from collections.abc import Sequence
from weakref import WeakValueDictionary

from backtrail.cache import LRUCache
from backtrail.native import plain_lock
from backtrail.privacy.known_values import KnownValues
from backtrail.processing.known_records import RecordCipher
from backtrail.provenance.code_arguments import SeenValues
from backtrail.provenance.documents import MAX_UNTRACED, Retrievals, UntracedFigure
from backtrail.store.interface import KnownRecord, Sealed
from backtrail.store.known import fingerprint

OPEN_BYTES = 64 * 2**20
ENDED_BYTES = 24 * 2**20
# Of one run's or session's records in the store. Past the first limit only credentials and the text that the
# agent's author asked to mask are added, and past the second nothing is.
STORED_BYTES, STORED_VITAL_BYTES = 4 * 2**20, 12 * 2**20
_SEALED_BYTES = 2 * 2**20
_STATE_BYTES, _ITEM_BYTES = 4000, 120  # the memory of an empty state, and of each hash or id in it


class Scope:
    """What the runs of one session share, or what a run without a session has alone."""

    def __init__(self) -> None:
        self.key = object()  # stands for it where its memory must not be held
        self.known = KnownValues()
        self.private: list[str] = []  # the values given to `sensitive()`
        self._records: dict[str, int] = {}  # the sizes of the stored records that `known` has, by id
        self.sealed: deque[Sealed] = deque()
        self._sealed_bytes = 0
        self.withheld_elsewhere = False  # another process has found a credential or confidential text

    @property
    def size(self) -> int:
        items = (len(self.private) + len(self._records) + len(self.sealed)) * _ITEM_BYTES
        return self.known.size + items + sum(map(len, self.private)) + self._sealed_bytes

    @property
    def record_ids(self) -> list[str]:
        return list(self._records)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.record_ids)

    def load(self, stored: Sequence[KnownRecord], cipher: RecordCipher) -> None:
        """Learn the values of the scope's stored records. Only those that are new need their blobs."""
        new = [record for record in stored if record.id not in self._records]
        cipher.load(new, self.known)
        self.withheld_elsewhere |= any(record.holds == "withheld" for record in new)
        sizes = ((record.id, self._records.get(record.id) or len(record.blob)) for record in stored)
        self._records = {record: size for record, size in sizes if size}

    def save(
        self, run: str, session: str, cipher: RecordCipher, copy_to: KnownValues | None = None
    ) -> KnownRecord | None:
        """Return a record of the values that were learnt since the last one, if there are any."""
        if not self.known.has_unsaved:
            return None
        stored = sum(self._records.values()) + len(self._records) * _ITEM_BYTES
        hashes = self.known.take_unsaved(only_vital=stored > STORED_BYTES, copy_to=copy_to)
        if hashes is None or stored > STORED_VITAL_BYTES:
            return None
        record = cipher.seal(run, session, hashes)
        self._records[record.id] = len(record.blob)
        return record

    def hold(self, entries: Sequence[Sealed]) -> None:
        """Keep the newest vault entries, to correct what was sent to a server."""
        self.sealed += entries
        self._sealed_bytes += sum(len(entry.blob) for entry in entries)
        while self._sealed_bytes > _SEALED_BYTES:
            self._sealed_bytes -= len(self.sealed.popleft().blob)


class RunState:
    def __init__(self) -> None:
        self.scope = Scope()
        self.session: str | None = None
        self.parent: str | None = None  # the run that started it
        self.continued: set[str] = set()  # the responses that it continues, until their chats are known
        self.chats: dict[str, str] = {}  # the stored session of each such chat, and a run that is in it
        self.shown = 0  # bytes of memory that its previews take
        self.recorded_as: str | None = None  # the session, or "", under which the store has a record of it
        self.other_sessions: set[str] = set()  # of further conversations that it took part in
        self.recorded_links: set[str] = set()  # its parent and other sessions, once the store has them
        self.audited_with: str | None = None  # the scope's fingerprint at the run's first audit intent
        self.lends = False  # it is more than a call outside any run, so such calls may hold its values
        self.confidential = False  # a confidential tool was called
        self.sensitive: set[str] = set()  # the run's own `sensitive` values
        self.private_sealed = 0  # how many of the scope's are in the vault
        self.learnt: set[bytes] = set()  # hashes of the parts that `known` has learnt
        self.indexed: set[bytes] = set()  # ...and of the histories whose mentions are in the store's index
        self.sealed: set[bytes] = set()  # ...and of the values that are in the vault
        self.spanless: set[bytes] = set()  # ...and of the tool results that only a model's input shows
        self.sent: dict[bytes, str] = {}  # the histories that a model was sent, and the first span of each
        self.asked: set[tuple[str, bytes]] = set()  # calls that a model turn asked for
        self.seen_values: SeenValues | None = None
        self.retrievals: Retrievals | None = None
        self.untraced: deque[UntracedFigure] = deque(maxlen=MAX_UNTRACED)  # in case a retrieval comes late
        self.weight = _STATE_BYTES  # as of its last batch

    @property
    def known(self) -> KnownValues:
        return self.scope.known

    @property
    def private(self) -> list[str]:
        return self.scope.private

    def measure(self) -> int:
        """Return about how many bytes the state takes. A shared scope counts in each of its runs."""
        items = (
            len(self.sensitive)
            + len(self.asked)
            + 2 * len(self.untraced)
            + sum(map(len, (self.learnt, self.indexed, self.sealed, self.spanless, self.sent)))
        )
        seen = sum(held.size for held in (self.seen_values, self.retrievals) if held)
        return _STATE_BYTES + items * _ITEM_BYTES + seen + self.scope.size


class RunStates:
    """Holds open runs apart from ended ones, so that a burst of short runs cannot evict a long one."""

    def __init__(self) -> None:
        self._lock = plain_lock()
        self._open: dict[str, RunState] = {}  # the least recently used first
        self._open_bytes = 0
        self._ended: LRUCache[str, RunState] = LRUCache(ENDED_BYTES)
        self._sessions: WeakValueDictionary[str, Scope] = WeakValueDictionary()

    def of(self, run: str, session: str | None) -> RunState:
        with self._lock:
            if state := self._open.pop(run, None):
                self._open[run] = state
            elif not (state := self._ended.peek(run)):
                state = self._open[run] = RunState()
                self._grow(state.weight)
            return self._in_session(state, session)

    def peek(self, run: str) -> RunState:
        """Return the run's state, or a temporary blank one if this process has none."""
        return self._open.get(run) or self._ended.peek(run) or RunState()

    def weigh(self, run: str, state: RunState, *, ended: bool) -> None:
        """Count the state's size after a batch, and evict the oldest states if there is no room."""
        with self._lock:
            before = state.weight
            if ended:
                state.seen_values = state.retrievals = None
            state.weight = state.measure()
            if run in self._open and not ended:
                self._grow(state.weight - before)
                return
            if self._open.pop(run, None):
                self._open_bytes -= before
            self._ended.put(run, state, state.weight)

    def forget_ended(self) -> None:
        self._ended.clear()

    def _grow(self, size: int) -> None:
        self._open_bytes += size
        while self._open_bytes > OPEN_BYTES and len(self._open) > 1:
            self._open_bytes -= self._open.pop(next(iter(self._open))).weight

    def _in_session(self, state: RunState, session: str | None) -> RunState:
        if session is not None and session != state.session:
            shared = self._sessions.setdefault(session, state.scope)
            if shared is not state.scope:
                shared.known.absorb(state.known)
                shared.private += state.private
                state.scope, state.private_sealed = shared, 0
            state.session = session
        return state
