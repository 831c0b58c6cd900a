"""Tracks the private values found in one run or session, so they are masked wherever else they appear."""

import threading
from collections.abc import Iterable
from itertools import islice
from typing import Protocol

from backtrail.privacy.confidential import Confidential
from backtrail.privacy.detect.match import SECRET, Match
from backtrail.privacy.literals import Literals
from backtrail.privacy.normalized_text import NormalizedText
from backtrail.privacy.patterns import Patterns, as_pattern, patterns_of_sensitive

MOST_PATTERNS = 50_000


class PatternSource(Protocol):
    @property
    def patterns(self) -> Patterns: ...


class KnownValues:
    """A bounded set of private values. When full, it drops the older half, credentials and `sensitive` values
    last.
    """

    __slots__ = ("_confidential", "_known", "_levels", "_lock", "_pending", "state", "withholds")

    def __init__(self) -> None:
        self.state: object = None  # None while empty, and another object after each change
        self.withholds = False  # whether it knows of something that even the vault must not hold
        self._known: Patterns = {}
        self._pending: list[bytes] = []
        self._levels: list[Literals] = []
        self._confidential: Confidential | None = None
        self._lock = threading.Lock()

    def learn(self, scan: PatternSource) -> None:
        if scan.patterns:
            self._add(scan.patterns)

    def add_sensitive(self, values: Iterable[str]) -> None:
        for value in values:
            self._add(patterns_of_sensitive(value))

    def withhold(self, snapshot: bytes, *, arguments: bool = False) -> None:
        """Learn confidential text. A tiny argument such as `number=3` is skipped, because replay needs it."""
        with self._lock:
            self._withheld().add(snapshot, tiny_too=not arguments)

    def absorb(self, other: "KnownValues") -> None:
        if other is self:
            return
        self._add(other._known.copy())
        if other._confidential:
            with self._lock:
                self._withheld().absorb(other._confidential)

    def find(self, view: NormalizedText) -> list[Match]:
        with self._lock:
            matches = list(self._confidential.find(view)) if self._confidential else []
            if self._pending:
                self._index_pending()
            text = as_pattern(view.plain) if self._levels else b""
            for level in self._levels:
                for index, start, end in level.find(text):
                    if match := self._known[level.patterns[index]].confirm(view.plain, start, end):
                        matches.append(match)
            return matches

    def _withheld(self) -> Confidential:
        self._confidential = self._confidential or Confidential()
        self.state, self.withholds = object(), True
        return self._confidential

    def _add(self, patterns: Patterns) -> None:
        with self._lock:
            for pattern, known in patterns.items():
                before = self._known.get(pattern)
                if before is None:
                    self._pending.append(pattern)
                elif known is before or known.rank <= before.rank:
                    continue
                self._known[pattern] = known
                self.state = object()
                self.withholds |= known.kind == SECRET
            if len(self._known) > MOST_PATTERNS:
                self._forget_older_half()

    def _forget_older_half(self) -> None:
        newest_first = reversed(self._known.items())
        kept = islice(sorted(newest_first, key=lambda item: -item[1].rank), MOST_PATTERNS // 2)
        self._known = dict(reversed(list(kept)))
        self._levels, self._pending = [], list(self._known)

    def _index_pending(self) -> None:
        """Index new patterns. Levels of similar size merge, so each is indexed O(log n) times."""
        patterns, self._pending = self._pending, []
        while self._levels and len(self._levels[-1].patterns) <= 2 * len(patterns):
            patterns += self._levels.pop().patterns
        self._levels.append(Literals(patterns))
