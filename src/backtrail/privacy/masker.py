"""Replaces the personal data and credentials in a snapshot (compact JSON) with keyed pseudonyms."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import translate
from functools import lru_cache, partial

import msgspec

from backtrail.privacy.confidential import CONFIDENTIAL
from backtrail.privacy.detect.encoded import encoded_texts
from backtrail.privacy.detect.match import ALLOWED, SECRET, Match
from backtrail.privacy.detect.numbers import national_number
from backtrail.privacy.detect.scanner import matches_of, scanner_for
from backtrail.privacy.detect.tracebacks import paths_and_hosts
from backtrail.privacy.handles import Handles
from backtrail.privacy.known_values import MOST_PATTERNS, KnownValues
from backtrail.privacy.normalized_text import NormalizedText, quoted
from backtrail.privacy.overlaps import outside, resolve_overlaps, split_names
from backtrail.privacy.patterns import FREE_TEXT, Patterns, is_username, patterns_of, patterns_of_letters
from backtrail.privacy.pseudonyms import PSEUDONYM, pseudonym
from backtrail.privacy.readings import across_seams, in_encoded, standing_for
from backtrail.privacy.scan import NO_HANDLES, DetectedValue, Masked, Scan, with_joined
from backtrail.privacy.splice import splice
from backtrail.privacy.streams import (
    Streamed,
    is_list_of_pieces,
    may_be_streamed,
    without_half_words,
    without_token_bytes,
)
from backtrail.settings import Privacy

_NEVER_SEALED = (SECRET, CONFIDENTIAL)
_SHAPED_BY_SEPARATORS = ("ssn", "tax_id", "national_id")  # no detector would find them as bare digits
_SHORT = 200  # strings up to this length are cached
_FRAME = re.compile(r"[\w.<>-]+:[\w.<> ]+:\d+").fullmatch
_NO_VIEW = NormalizedText(b"")


class Masker:
    def __init__(self, secret: bytes, privacy: Privacy) -> None:
        self._privacy = privacy
        self.handles = Handles(secret)
        self._patterns = {_as_kind(kind): re.compile(source) for kind, source in privacy.patterns.items()}
        self._shows_users = "user" in map(str.lower, privacy.allow_keys)
        self.has_own_patterns = bool(self._patterns)
        self._is_allowed = re.compile("|".join(map(translate, privacy.allow_values)) or "(?!)", re.I).match
        self.scan_short = lru_cache(maxsize=8192)(self._scan_text)

    def clear_caches(self) -> None:
        """Drop the cached results for single values. Each can keep a megabyte of freed memory in use."""
        for cached in (self.scan_short, self.handles.of_short, patterns_of, national_number):
            cached.cache_clear()

    def scan(self, snapshot: bytes, keys: tuple[str, ...] = ()) -> Scan:
        """Run the detectors. `keys` are extra keys whose values are private."""
        if not may_be_streamed(snapshot):
            return self._detect(snapshot, keys)
        return with_joined(snapshot, lambda json, whole: self._detect(json, keys, whole))

    def count(self, snapshot: bytes, keys: tuple[str, ...]) -> int:
        """Return how many values the detectors find, which takes far less memory than a scan."""
        return len(self._matches(NormalizedText(snapshot), keys))

    def scan_stored(self, snapshot: bytes) -> Scan:
        """Prepare text that was masked before. Only known values are looked for in it."""
        if not may_be_streamed(snapshot):
            return self._without_matches(snapshot)
        return with_joined(snapshot, self._without_matches)

    def condensed(self, scan: Scan, keys: tuple[str, ...]) -> Scan:
        """Return a scan that has only this one's results, and is made again when more is needed.

        A match takes twenty times the memory of its text, and a view up to nine times.
        """
        alone, again = self._alone(scan), partial(self.scan, scan.snapshot, keys)
        return Scan(
            scan.snapshot,
            _NO_VIEW,
            [],
            (),
            scan.patterns,
            alone.handles,
            alone,
            scan.may_withhold,
            again=again,
        )

    def learn_partly_masked(self, seen: str, matches: Iterable[Match], known: KnownValues) -> None:
        """Learn how a viewed text's credentials and `mask` fields read in text stored earlier."""
        for match in matches:
            if match.kind in FREE_TEXT and not match.by_shape:
                text = seen[match.start : match.end]
                if not text.isalnum() and (earlier := self.partly_masked(text, known)):
                    known.add(patterns_of(match.kind, NormalizedText(earlier.encode()).text))

    def partly_masked(self, text: str, known: KnownValues) -> str | None:
        """Return a text that is not known yet as it was stored so far, if only a part of it was masked.

        Without this form, "beaten by <name:…> at home" would not be recognised as the text that it is.
        """
        masked = self.text(text, known)[0]
        return masked if masked != text and sum(map(str.isalnum, PSEUDONYM.sub("", masked))) > 3 else None

    def joined(self, scan: Scan, known: KnownValues, *, sealing: bool = False) -> Scan:
        """Return the scan to mask by: the joined one if the value is a stream, else `scan` itself.

        What only may be a stream, and what goes to the vault, is joined only if that masks more.
        """
        if scan.joined is None:
            return scan
        apart, together = (self._found_texts(each, known, sealing) for each in (scan, scan.joined))
        if scan.streamed is Streamed.GROWING:  # an earlier piece may end in the middle of any value
            is_better = bool(together)
        elif scan.streamed >= Streamed.SURELY:
            is_better = bool(together - apart) or not (sealing or apart - together)
        else:
            is_better = _letters(together) > _letters(apart)
        return scan.joined if is_better else scan

    def mask(self, scan: Scan, known: KnownValues) -> Masked:
        if scan.joined:
            scan = self.joined(scan, known)
        state = known.state
        if state is None:
            return self._alone(scan)
        if (latest := scan.latest) and latest[0] is state:
            return latest[1]
        searched = self._expanded(scan, known) if scan.again else scan
        more = self._known(searched, known, searched.replaced)
        masked = self._masked(searched, more) if more else self._alone(scan)
        scan.latest = state, masked
        return masked

    def sealable(self, scan: Scan, known: KnownValues) -> bytes:
        """Return the snapshot for the vault, with only credentials and confidential text replaced."""
        if not (scan.may_withhold or known.withholds):
            return scan.snapshot
        if scan.again:
            scan = scan.again()
        if scan.joined:
            scan = self.joined(scan, known, sealing=True)
        edits = self.withheld(scan, known)
        return without_token_bytes(splice(scan.view.raw, edits).encode()) if edits else scan.snapshot

    def withheld(self, scan: Scan, known: KnownValues) -> list[tuple[int, int, str]]:
        """Return the start, end and pseudonym of each credential and confidential text."""
        matches = scan.matches + self._known(scan, known) if known.withholds else scan.matches
        vital = [match for match in matches if match.kind in _NEVER_SEALED]
        return self._edits(scan.view, resolve_overlaps(vital, scan.view.plain)) if vital else []

    def text(self, text: str, known: KnownValues) -> tuple[str, Collection[str]]:
        scan = self.scan_short(text) if len(text) <= _SHORT else self._scan_text(text)
        if known.state is None and not (scan.matches or scan.joined):
            return text, NO_HANDLES
        return self._as_text(text, scan, known)

    def error_text(self, text: str, known: KnownValues) -> tuple[str, Collection[str]]:
        """Mask like `text`, and mask paths and hosts too. A `module:function:line` frame is kept."""
        return (text, NO_HANDLES) if _FRAME(text) else self._as_text(text, self.scan_error(text), known)

    def scan_error(self, text: str, keys: tuple[str, ...] = ()) -> Scan:
        """Scan an error message, including its paths and hosts, so that they can be masked elsewhere too."""
        scan = self.scan(quoted(text), keys)
        return self._scan(scan.snapshot, scan.view, [*scan.matches, *paths_and_hosts(scan.view)])

    def learn_user(self, user: str, known: KnownValues) -> None:
        """Learn a run's user if it is a username, which would otherwise stand beside its pseudonym."""
        if is_username(user) and not (self._shows_users or self.scan_short(user).matches):
            known.add_found({user: "user"})

    def identity(self, value: str, known: KnownValues) -> tuple[str, Collection[str]]:
        """Return a pseudonym for a run's user. An email or a name gets the same one as anywhere else.

        With `user` among `allow_keys` it stays readable, unless it is a credential.
        """
        handle = self.handles.of_user(value)
        if self._shows_users:
            readable = self.mask(self.scan(msgspec.json.encode({"user": value})), known)
            return msgspec.json.decode(readable.json)["user"], {handle, *readable.handles}
        masked, handles = self.text(value, known)
        if PSEUDONYM.fullmatch(masked):
            return masked, handles
        return pseudonym("user", handle), {handle, *handles}

    def found(self, scan: Scan, known: KnownValues) -> list[DetectedValue]:
        """Return the values that `mask` would replace, in order."""
        view = scan.view
        return [
            DetectedValue(match.kind, view.text[match.start : match.end], *edit)
            for match in resolve_overlaps(scan.matches + self._known(scan, known), view.plain)
            for edit in self._edits(view, [match])
        ]

    def substitute(
        self, scan: Scan, known: KnownValues, replacement: Callable[[DetectedValue], str]
    ) -> bytes:
        """Mask like `mask`, with the text that `replacement` gives in place of each pseudonym."""
        scan = self.joined(scan, known)
        edits = ((f.start, f.end, quoted(replacement(f)).decode()[1:-1]) for f in self.found(scan, known))
        return splice(scan.view.raw, edits).encode()

    def _detect(self, snapshot: bytes, keys: tuple[str, ...], joined: Scan | None = None) -> Scan:
        view = NormalizedText(snapshot)
        matches = self._matches(view, keys)
        if joined:
            matches = without_half_words(matches, view.plain, joined.view.plain, joined.streamed)
        patterns: Patterns = {}
        for start, end, text in (encoded := encoded_texts(view)):
            if (inner := self._detect(quoted(text), keys)).matches:
                matches.append(standing_for(start, end, inner.matches, inner.view))
                patterns |= inner.patterns
        scan = self._scan(snapshot, view, matches)
        scan.encoded = encoded
        scan.patterns |= patterns
        return scan

    def _expanded(self, condensed: Scan, known: KnownValues) -> Scan:
        """Return a scan to search for known values. Only free text may go on through a pseudonym."""
        if condensed.again and known.has_free_text:
            return condensed.again()
        scan = self._without_matches(self._alone(condensed).json)
        scan.handles = condensed.handles
        return scan

    def _matches(self, view: NormalizedText, keys: tuple[str, ...]) -> list[Match]:
        return scanner_for(self._privacy.keys + keys, self._privacy.allow_keys).find(view)

    def _without_matches(self, json: bytes, _joined: Scan | None = None) -> Scan:
        allowed = self._detect(json, ()).allowed if self._privacy.allow_keys else ()
        view = NormalizedText(json)
        return Scan(
            json, view, [], allowed, {}, NO_HANDLES, Masked(json, NO_HANDLES), encoded=encoded_texts(view)
        )

    def _found_texts(self, scan: Scan, known: KnownValues, sealing: bool) -> Counter[str]:
        as_written = self._without_exceptions(scan.view, known.find(scan.view.plain), list(scan.allowed))
        matches = [m for m in scan.matches + as_written if not sealing or m.kind in _NEVER_SEALED]
        return Counter(scan.view.plain[m.start : m.end] for m in resolve_overlaps(matches, scan.view.plain))

    def _scan_text(self, text: str) -> Scan:
        return self.scan(quoted(text))

    def _scan(self, snapshot: bytes, view: NormalizedText, matches: list[Match]) -> Scan:
        if self._patterns:
            matches += matches_of(self._patterns, view)
        if not matches:
            return Scan(snapshot, view, matches, (), {}, NO_HANDLES, Masked(snapshot, NO_HANDLES))
        allowed = [f for f in matches if f.kind == ALLOWED] if self._privacy.allow_keys else []
        matches = self._without_exceptions(view, matches, allowed)
        by_shape = {(f.start, f.end) for f in matches if f.by_shape and f.kind not in _SHAPED_BY_SEPARATORS}
        patterns: Patterns = {}
        handles: set[str] = set()
        has_secret = False
        for match in matches:
            text = view.text[match.start : match.end]
            handles.update(self.handles.of_match(match, view))
            has_secret = has_secret or match.kind in _NEVER_SEALED
            has_room = len(patterns) < MOST_PATTERNS or match.kind in FREE_TEXT
            if has_room and (match.start, match.end) not in by_shape:
                patterns |= patterns_of(match.kind, text)
                if match.kind in FREE_TEXT:
                    raw = view.raw[view.in_raw(match.start) : view.in_raw(match.end)]
                    patterns |= patterns_of_letters(match.kind, text, raw)
        for name in split_names(matches, view):
            handles.update(self.handles.of_short("name", name))
            patterns |= patterns_of("name", name)
        replaced = resolve_overlaps(matches, view.plain)
        return Scan(
            snapshot, view, matches, tuple(allowed), patterns, frozenset(handles), None, has_secret, replaced
        )

    def _without_exceptions(
        self, view: NormalizedText, matches: list[Match], allowed: list[Match]
    ) -> list[Match]:
        if self._privacy.allow_values:
            allowed = allowed + [f for f in matches if self._is_allowed(view.text[f.start : f.end])]
        if not allowed:
            return matches
        vital = [f for f in matches if f.kind in _NEVER_SEALED]
        return vital + outside(matches, allowed)

    def _known(self, scan: Scan, known: KnownValues, replaced: Sequence[Match] = ()) -> list[Match]:
        if not known.state:
            return []
        if not known.withholds:
            return self._search(scan, known, replaced)
        searched = scan.searched  # the trace and the vault both ask
        if searched is None or searched[0] is not known.state:
            searched = scan.searched = known.state, self._search(scan, known, ())
        return searched[1]

    def _search(self, scan: Scan, known: KnownValues, replaced: Sequence[Match]) -> list[Match]:
        found = known.find(scan.view.plain, replaced)
        if known.has_free_text or is_list_of_pieces(scan.snapshot):
            found += across_seams(scan.view, known.find)
        if scan.encoded:
            found += in_encoded(scan.encoded, known.find)
        return found and self._without_exceptions(scan.view, found, list(scan.allowed))

    def _alone(self, scan: Scan) -> Masked:
        scan.alone = scan.alone or self._masked(scan, [])
        return scan.alone

    def _masked(self, scan: Scan, more: list[Match]) -> Masked:
        """Replace the scan's matches, and `more` that only the run's known values give."""
        view = scan.view
        ranges = resolve_overlaps(scan.matches + more, view.plain) if more else scan.replaced
        added = [self.handles.of_match(f, view) for f in ranges if f.kind != CONFIDENTIAL]
        return Masked(splice(view.raw, self._edits(view, ranges)).encode(), scan.handles.union(*added))

    def _edits(self, view: NormalizedText, ranges: Iterable[Match]) -> list[tuple[int, int, str]]:
        edits = [
            (f.start, f.end, pseudonym(f.kind, (f.handles or self.handles.of_match(f, view))[0]))
            for f in ranges
        ]
        return (
            [(view.in_raw(start), view.in_raw(end), text) for start, end, text in edits]
            if view.is_shifted
            else edits
        )

    def _as_text(self, text: str, scan: Scan, known: KnownValues) -> tuple[str, Collection[str]]:
        known.learn(scan)
        masked = self.mask(scan, known)
        if masked.json is scan.snapshot:
            return text, NO_HANDLES
        return msgspec.json.decode(masked.json, type=str), masked.handles


def _letters(texts: Counter[str]) -> int:
    return sum(sum(map(str.isalnum, text)) * count for text, count in texts.items())


def _as_kind(name: str) -> str:
    kind = re.sub(r"[^a-z0-9]+", "_", name.lower()).lstrip("_0123456789")[:40]
    return "private" if kind in ("", ALLOWED) else kind
