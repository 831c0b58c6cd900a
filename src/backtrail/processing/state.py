"""Holds what the pipeline needs to know about a run from one batch to the next."""

import threading

from backtrail.cache import LRUCache
from backtrail.privacy.known_values import KnownValues
from backtrail.provenance.code_arguments import SeenValues

_OPEN_RUNS = 10_000
_ENDED_RUNS = 500
_SESSIONS = 2_000


class RunState:
    def __init__(self) -> None:
        self.known = KnownValues()
        self.session: str | None = None
        self.confidential = False  # a confidential tool was called
        self.sensitive = 0  # how many of the run's `sensitive` values `known` has
        self.private: list[str] = []  # those values, and those of its session's earlier runs
        self.private_sealed = 0
        self.learnt: set[bytes] = set()  # hashes of the parts that `known` has learnt
        self.seen: set[bytes] = set()  # ...and of those whose pseudonyms are in the store's index
        self.sealed: set[bytes] = set()  # ...and of the values that are in the vault
        self.asked: set[tuple[str, bytes]] = set()  # calls that a model turn asked for
        self.seen_values: SeenValues | None = None


class RunStates:
    """Holds open runs apart from ended ones, so that a burst of short runs cannot evict a long one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[str, RunState] = {}
        self._ended: LRUCache[str, RunState] = LRUCache(_ENDED_RUNS)
        self._sessions: LRUCache[str, tuple[KnownValues, list[str]]] = LRUCache(_SESSIONS)

    def of(self, run: str, session: str | None) -> RunState:
        with self._lock:
            state = self._open.pop(run, None)
            if state is None and (state := self._ended.get(run)):
                return self._in_session(state, session)
            self._open[run] = state = state or RunState()
            if len(self._open) > _OPEN_RUNS:
                del self._open[next(iter(self._open))]
            return self._in_session(state, session)

    def peek(self, run: str) -> RunState:
        """Return the run's state, or a temporary blank one if this process has none."""
        return self._open.get(run) or self._ended.get(run) or RunState()

    def end(self, run: str) -> None:
        with self._lock:
            if state := self._open.pop(run, None):
                state.seen_values = None
                self._ended.put(run, state)

    def _in_session(self, state: RunState, session: str | None) -> RunState:
        if session is not None and session != state.session:
            if shared := self._sessions.get(session):
                if state.learnt or state.sensitive:
                    shared[0].absorb(state.known)
                    shared[1].extend(state.private)
                (state.known, state.private), state.private_sealed = shared, 0
            else:
                self._sessions.put(session, (state.known, state.private))
            state.session = session
        return state
