"""Tracks the private values found in one run or session, so they are masked wherever else they appear."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, filterfalse, islice
from operator import attrgetter
from typing import Protocol

from backtrail.native import plain_lock
from backtrail.privacy.confidential import Confidential
from backtrail.privacy.detect.match import SECRET, Match
from backtrail.privacy.hashed_values import HashedValues, Hashes
from backtrail.privacy.letters import Letters
from backtrail.privacy.literals import Literals
from backtrail.privacy.normalized_text import NormalizedText, viewed
from backtrail.privacy.patterns import (
    Hit,
    KnownValue,
    Patterns,
    as_pattern,
    patterns_of,
    patterns_of_sensitive,
    patterns_of_start,
)

MOST_PATTERNS = 50_000
# The memory that a pattern, a hash and each character of a pattern take.
_PATTERN_BYTES, _HASH_BYTES, _INDEX_BYTES = 200, 100, 16
_ESCAPED = re.compile(rb"[\\\s]").search  # a backslash before a blank is viewed as one more blank
_ONLY_PSEUDONYMS = re.compile(rb"[^\w\x01\x80-\xff]*+\x01[^\w\x80-\xff]*+").fullmatch
_WORD_START = re.compile(rb"(?s)(?<![a-z0-9])(?=(\S...))")
_START_OF_SHAPE = re.compile(
    r"(?<![\w.+-])(?:(\w[\w.+-]*+@[\w.-]*+)|(?!\d{4}-\d\d-)(?:[A-Z]{2}|\+)?\d(?>[ -]?\d){7,}+)(?= ?\Z)"
).search
_LONGEST_TAIL = 200
_start, _kind, _match = attrgetter("start"), attrgetter("kind"), attrgetter("match")


class PatternSource(Protocol):
    @property
    def patterns(self) -> Patterns: ...


class KnownValues:
    """A bounded set of private values. When full, it drops the older half, credentials and `sensitive` values
    last.
    """

    def __init__(self) -> None:
        self.state: object = None  # None while empty, and another object after each change
        self.withholds = False  # whether it knows of something that even the vault must not hold
        self.has_private_text = False  # whether it knows of text that the agent's author asked to mask
        self._known: Patterns = {}
        self._pending: list[bytes] = []
        self._levels: list[Literals] = []
        self._unsaved: Patterns = {}
        self._characters = 0
        self._hashed = HashedValues()  # what was loaded from the store
        self._has_hashes = False
        self._has_letters = False  # whether any value is also looked for by its letters alone
        self._confidential = Confidential()
        self._lender: Callable[[], KnownValues] | None = None
        self._borrowed_for: set[int] = set()  # the hashes of texts, since each is searched several times
        self._lock = plain_lock()

    @property
    def size(self) -> int:
        """About how many bytes of memory it takes."""
        patterns = (len(self._known) + len(self._hashed)) * _PATTERN_BYTES + self._characters * _INDEX_BYTES
        return patterns + len(self._confidential.hashes) * _HASH_BYTES

    @property
    def has_free_text(self) -> bool:
        """Whether it knows of a value that can have any shape."""
        return self.withholds or self.has_private_text

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved or self._confidential.unsaved)

    def learn(self, scan: PatternSource) -> None:
        if scan.patterns:
            self.add(scan.patterns)

    def add_sensitive(self, values: Iterable[str]) -> None:
        for value in values:
            self.add(patterns_of_sensitive(value))

    def add_found(self, kinds: Mapping[str, str]) -> None:
        """Add values that were detected elsewhere, each with its kind."""
        for value, kind in kinds.items():
            self.add(patterns_of(kind, viewed(value)))

    def withhold(self, snapshot: bytes, *, arguments: bool = False, only_phrases: bool = False) -> None:
        """Learn confidential text. A tiny argument such as `number=3` is skipped, because replay needs it."""
        with self._lock:
            self._withheld().add(snapshot, tiny_too=not arguments, only_phrases=only_phrases)

    def absorb(self, other: "KnownValues", *, loaded_too: bool = False) -> None:
        if other is self:
            return
        if loaded_too and other._has_hashes:
            with self._lock, other._lock:
                self._hashed.absorb(other._hashed)
                self._has_hashes = True
                self._has_letters |= other._has_letters
                self._widen_to(other)
        self.add(other._known.copy())
        if other._confidential.hashes:
            with self._lock:
                self._withheld().learn(other._confidential.hashes.copy())

    def borrow_from(self, lender: Callable[[], "KnownValues"]) -> None:
        """Learn each of the lender's values when a text that is searched holds it."""
        if (other := lender()).state:
            with self._lock:
                self._lender, self._borrowed_for = lender, set()
                self._widen_to(other)

    def learn_quotations(self, lender: "KnownValues", plain: str) -> None:
        """Learn what this normalised text quotes of the lender's confidential text."""
        with lender._lock:
            quotations = list(lender._confidential.find(plain)) if lender._confidential.hashes else []
        with self._lock:
            for match in quotations:
                self._withheld().add_quotation(plain[match.start : match.end])

    def patterns_in(self, plain: str) -> Patterns:
        """Return the patterns of the values in a normalised text, also for other levels of escaping."""
        with self._lock:
            # Reversed, since a value that was loaded comes last and lacks its spelling.
            found = {form: each for form, each, _ in reversed(list(self._found(plain)))}
            vital = {form: each.spelling for form, each in found.items() if each.rank > 1 and each.spelling}
            escaped = {spelling for form, spelling in vital.items() if _ESCAPED(form)}
            others = self._known.items() if escaped else ()
            return found | {form: each for form, each in others if each.spelling in escaped}

    def load(self, hashes: Hashes) -> None:
        """Add values that were stored, perhaps by another process."""
        with self._lock:
            self._hashed.add(hashes)
            self._has_hashes = len(self._hashed) > 0
            self._has_letters |= any(value.match == "letters" for value, _ in hashes.values)
            self._confidential.hashes.update(hashes.phrases)
            self.state = object()
            self.withholds |= hashes.withholds
            self.has_private_text |= bool(hashes.phrases) or any(
                value.kind == "private" for value, _ in hashes.values
            )

    def take_unsaved(
        self, *, only_vital: bool = False, copy_to: "KnownValues | None" = None
    ) -> Hashes | None:
        """Return the hashes of the values learnt since the last call, if there are any.

        `only_vital` leaves out all but credentials and the text that the agent's author asked to mask.
        """
        with self._lock:
            new, self._unsaved = self._unsaved, {}
            hashes = self._hashed.missing({k: v for k, v in new.items() if v.rank > 1} if only_vital else new)
            hashes.phrases, self._confidential.unsaved = self._confidential.unsaved, []
            filters = self._confidential.word_filters() if copy_to and hashes.phrases else []
        if copy_to:
            copy_to.add(new)
        if copy_to and hashes.phrases:
            copy_to._withheld().learn(hashes.phrases + filters)
        return hashes if hashes.values or hashes.phrases else None

    def mark_unsaved(self) -> None:
        """Make `take_unsaved` return every value again, after a write has failed."""
        with self._lock:
            self._unsaved = self._known.copy()
            self._confidential.unsaved = list(self._confidential.hashes)

    def has_credential_among(self, words: set[int]) -> bool:
        """Return whether a text with these word hashes has all the words of a loaded credential."""
        return any(map(words.issuperset, self._hashed.credentials))

    def unfinished(self, view: NormalizedText) -> int | None:
        """Return where a known value may start that the end of this snapshot of a string cuts off."""
        plain = view.plain[:-1]
        text = as_pattern(plain)
        with self._lock:
            starts = [self._hashed.unfinished(text), self._confidential.unfinished(plain)]
            starts += (start for start, _ in _unfinished(text, self._known))
        return min(filter(None, starts), default=None)

    def learn_unfinished(self, plain: str, *, shapes_too: bool) -> None:
        """Learn the start of a known value, if this normalised text ends in one.

        `shapes_too` adds the start of an email address or a long number, which is not known even when whole.
        """
        if shapes_too and (shaped := _START_OF_SHAPE(plain)):
            self.add(patterns_of_start(shaped[0], KnownValue("email" if shaped[1] else "private", "word")))
        with self._lock:
            found = list(_unfinished(as_pattern(plain), self._known))
        for start, value in found:
            self.add(patterns_of_start(plain[start:], value))

    def find(self, plain: str, replaced: Sequence[Match] = ()) -> list[Match]:
        """Find the known values in a normalised text, but perhaps not within the sorted ranges `replaced`."""
        if self._lender and hash(plain) not in self._borrowed_for:
            self._borrowed_for.add(hash(plain))
            lender = self._lender()
            self.add(lender.patterns_in(plain))
            self.learn_quotations(lender, plain)
        with self._lock:
            matches = list(self._confidential.find(plain)) if self._confidential.hashes else []
            return matches + [match for _, _, match in self._found(plain, replaced)]

    def phrases(self) -> set[int]:
        return self._confidential.phrases()

    def _found(self, plain: str, replaced: Sequence[Match] = ()) -> Iterator[tuple[bytes, KnownValue, Match]]:
        if self._pending:
            self._index_pending()
        text = as_pattern(plain) if self._levels or self._has_hashes else b""
        hits = chain(self._hits(text), self._hits_by_letters(text) if self._has_letters else ())
        for pattern, value, start, end in hits:
            if replaced and (place := bisect_right(replaced, start, key=_start)):
                around = replaced[place - 1]
                if end <= around.end and around.kind == value.kind:
                    continue
            if match := value.confirm(plain, start, end):
                yield pattern, value, match

    def _hits(self, text: bytes) -> Iterator[Hit]:
        for level in self._levels:
            for index, start, end in level.find(text):
                yield (pattern := level.patterns[index]), self._known[pattern], start, end
        if self._has_hashes:
            yield from self._hashed.find(text)

    def _hits_by_letters(self, text: bytes) -> Iterator[Hit]:
        letters = Letters(text)
        for pattern, value, start, end in self._hits(letters.text):
            if value.match == "letters":
                yield pattern, value, *letters.in_whole(start, end)

    def _widen_to(self, other: "KnownValues") -> None:
        self.state = object()
        self.withholds |= other.withholds
        self.has_private_text |= other.has_private_text

    def _withheld(self) -> Confidential:
        self.state, self.withholds, self.has_private_text = object(), True, True
        return self._confidential

    def add(self, patterns: Patterns) -> None:
        with self._lock:
            held = self._known.get
            new = {
                pattern: value
                for pattern, value in patterns.items()
                if (before := held(pattern)) is None or (value is not before and value.rank > before.rank)
            }
            # A replay may label a pseudonym, which would then match every other one.
            for pattern in filter(_ONLY_PSEUDONYMS, list(new)):
                del new[pattern]
            if not new:
                return
            unindexed = list(filterfalse(held, new))
            self._pending += unindexed
            self._characters += sum(map(len, unindexed))
            self._known |= new
            self._unsaved |= new
            kinds = set(map(_kind, new.values()))
            self.withholds |= SECRET in kinds
            self.has_private_text |= "private" in kinds
            self._has_letters |= "letters" in map(_match, new.values())
            self.state = object()
            if len(self._known) > MOST_PATTERNS:
                self._forget_older_half()

    def _forget_older_half(self) -> None:
        newest_first = reversed(self._known.items())
        kept = islice(sorted(newest_first, key=lambda item: -item[1].rank), MOST_PATTERNS // 2)
        self._known = dict(reversed(list(kept)))
        self._levels, self._pending = [], list(self._known)
        self._characters = sum(map(len, self._known))
        self._unsaved = dict(islice(self._unsaved.items(), 2 * MOST_PATTERNS))

    def _index_pending(self) -> None:
        """Index new patterns. Levels of similar size merge, so each is indexed O(log n) times."""
        patterns, self._pending = self._pending, []
        while self._levels and len(self._levels[-1].patterns) <= 2 * len(patterns):
            patterns += self._levels.pop().patterns
        self._levels.append(Literals(patterns))


def _unfinished(text: bytes, patterns: Patterns) -> Iterator[tuple[int, KnownValue]]:
    """Yield each place from which the rest of the text is the start of a pattern, with its value."""
    tails = defaultdict(list)
    for word in _WORD_START.finditer(text, max(len(text) - _LONGEST_TAIL, 0)):
        tail = text[(start := word.start()) :]
        tails[tail[:4]].append((start, tail, False))
        if tail[:1].isalnum() and (letters := Letters(tail).text) != tail:
            tails[letters[:4]].append((start, letters, True))
    for pattern, value in patterns.items():
        for start, tail, by_letters in tails.get(pattern[:4], ()):
            is_comparable = not by_letters or value.match == "letters"
            if is_comparable and len(pattern) > len(tail) and pattern.startswith(tail):
                yield start, value
