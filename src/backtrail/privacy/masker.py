"""Replaces the personal data and credentials in a snapshot (compact JSON) with keyed pseudonyms."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import translate
from functools import lru_cache, partial

import msgspec
from msgspec import Struct

from backtrail.privacy.canonical import parts_of_name, spelling, spellings_to_search
from backtrail.privacy.confidential import CONFIDENTIAL
from backtrail.privacy.detect.encoded import encoded_texts
from backtrail.privacy.detect.match import ALLOWED, SECRET, Match
from backtrail.privacy.detect.numbers import national_number
from backtrail.privacy.detect.scanner import matches_of, scanner_for
from backtrail.privacy.detect.tracebacks import paths_and_hosts
from backtrail.privacy.known_values import MOST_PATTERNS, KnownValues
from backtrail.privacy.normalized_text import MASKED, NormalizedText, quoted, viewed
from backtrail.privacy.overlaps import outside, resolve_overlaps, split_names
from backtrail.privacy.patterns import FREE_TEXT, Patterns, is_username, patterns_of, patterns_of_letters
from backtrail.privacy.pseudonyms import PSEUDONYM, keyed_hash, keyed_hasher, pseudonym
from backtrail.privacy.readings import across_seams, in_encoded, standing_for
from backtrail.privacy.record_numbers import HASH_DIGITS, record_numbers
from backtrail.privacy.splice import splice
from backtrail.privacy.streams import (
    Streamed,
    is_list_of_pieces,
    join_stream,
    may_be_streamed,
    without_half_words,
    without_token_bytes,
    without_token_keys,
)
from backtrail.settings import Privacy

_NEVER_SEALED = (SECRET, CONFIDENTIAL)
_SHAPED_BY_SEPARATORS = ("ssn", "tax_id", "national_id")  # no detector would find them as bare digits
_SHORT = 200  # strings up to this length are cached
_FRAME = re.compile(r"[\w.<>-]+:[\w.<> ]+:\d+").fullmatch
_NONE: frozenset[str] = frozenset()
_NO_VIEW = NormalizedText(b"")


class Masked(Struct, gc=False):
    json: bytes
    handles: frozenset[str]
    mentions: frozenset[str] | None = None  # see `Masker.mentions`


class DetectedValue(Struct, frozen=True):
    """A part of a snapshot that masking replaces."""

    kind: str
    text: str  # with escapes undone
    start: int  # in the decoded snapshot
    end: int
    pseudonym: str


class Scan(Struct, gc=False, eq=False):
    """The result of running the detectors on a snapshot. It does not depend on the run."""

    snapshot: bytes
    view: NormalizedText
    matches: list[Match]
    allowed: tuple[Match, ...]
    patterns: Patterns
    handles: frozenset[str]
    alone: Masked | None = None
    may_withhold: bool = False  # whether it may hold something that the vault must not
    replaced: Sequence[Match] = ()  # the matches without their overlaps
    joined: "Scan | None" = None  # of the same value with its streamed text joined
    streamed: Streamed = Streamed.NO
    encoded: Sequence[tuple[int, int, str]] = ()  # the start, end and text of its base64 strings
    latest: tuple[object, Masked] | None = None  # with the state of the known values that it was masked under
    searched: tuple[object, list[Match]] | None = None  # the known values in it, with their state
    again: "Callable[[], Scan] | None" = None  # set if it is condensed: see `Masker.condensed`


_ScanOne = Callable[[bytes, Scan | None], Scan]  # takes a snapshot, and the scan of its joined form


class Masker:
    def __init__(self, secret: bytes, privacy: Privacy) -> None:
        self._privacy = privacy
        self._hash = keyed_hash(secret)
        self._patterns = {_as_kind(kind): re.compile(source) for kind, source in privacy.patterns.items()}
        self._shows_users = "user" in map(str.lower, privacy.allow_keys)
        self.has_own_patterns = bool(self._patterns)
        self._is_allowed = re.compile("|".join(map(translate, privacy.allow_values)) or "(?!)", re.I).match
        self.scan_short = lru_cache(maxsize=8192)(self._scan_text)
        self._short_handles = lru_cache(maxsize=4096)(self._handles_of)
        self._record_hasher = keyed_hasher(secret)
        self._record_hasher.update(b"record ")

    def clear_caches(self) -> None:
        """Drop the cached results for single values. Each can keep a megabyte of freed memory in use."""
        for cached in (self.scan_short, self._short_handles, patterns_of, national_number):
            cached.cache_clear()

    def scan(self, snapshot: bytes, keys: tuple[str, ...] = ()) -> Scan:
        """Run the detectors. `keys` are extra keys whose values are private."""
        if not may_be_streamed(snapshot):
            return self._detect(snapshot, keys)
        return _with_joined(snapshot, lambda json, whole: self._detect(json, keys, whole))

    def count(self, snapshot: bytes, keys: tuple[str, ...]) -> int:
        """Return how many values the detectors find, which takes far less memory than a scan."""
        return len(self._matches(NormalizedText(snapshot), keys))

    def scan_stored(self, snapshot: bytes) -> Scan:
        """Prepare text that was masked before. Only known values are looked for in it."""
        if not may_be_streamed(snapshot):
            return self._without_matches(snapshot)
        return _with_joined(snapshot, self._without_matches)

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

    def mentions(self, masked: Masked) -> frozenset[str]:
        """Return the handles that a masked value is indexed under: its personal data and record numbers."""
        if masked.mentions is None:
            masked.mentions = masked.handles.union(self._record_handles(record_numbers(masked.json)))
        return masked.mentions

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
            return text, _NONE
        return self._as_text(text, scan, known)

    def error_text(self, text: str, known: KnownValues) -> tuple[str, Collection[str]]:
        """Mask like `text`, and mask paths and hosts too. A `module:function:line` frame is kept."""
        return (text, _NONE) if _FRAME(text) else self._as_text(text, self.scan_error(text), known)

    def scan_error(self, text: str) -> Scan:
        """Scan an error message, including its paths and hosts, so that they can be masked elsewhere too."""
        scan = self._scan_text(text)
        return self._scan(scan.snapshot, scan.view, [*scan.matches, *paths_and_hosts(scan.view)])

    def learn_user(self, user: str, known: KnownValues) -> None:
        """Learn a run's user if it is a username, which would otherwise stand beside its pseudonym."""
        if is_username(user) and not (self._shows_users or self.scan_short(user).matches):
            known.add_found({user: "user"})

    def identity(self, value: str, known: KnownValues) -> tuple[str, Collection[str]]:
        """Return a pseudonym for a run's user. An email or a name gets the same one as anywhere else.

        With `user` among `allow_keys` it stays readable, unless it is a credential.
        """
        handle = self._hash(spelling("user", value))
        if self._shows_users:
            readable = self.mask(self.scan(msgspec.json.encode({"user": value})), known)
            return msgspec.json.decode(readable.json)["user"], {handle, *readable.handles}
        masked, handles = self.text(value, known)
        if PSEUDONYM.fullmatch(masked):
            return masked, handles
        return pseudonym("user", handle), {handle, *handles}

    def record_handle(self, number: str) -> str:
        """Return the keyed hash under which a record number is indexed."""
        return self._record_handles([number.lower().encode(errors="replace")])[0]

    def _record_handles(self, numbers: Iterable[bytes]) -> list[str]:
        handles = []
        for number in numbers:
            (hasher := self._record_hasher.copy()).update(number)
            handles.append(hasher.hexdigest()[:HASH_DIGITS])
        return handles

    def handles(self, raw: str) -> list[str]:
        """Return every handle that a typed value may be indexed under. A pseudonym gives its own prefix."""
        raw = raw.strip()
        text = viewed(raw)
        spellings = dict.fromkeys(spellings_to_search(text) if text.strip(MASKED) else ())
        shown = PSEUDONYM.fullmatch(f"<{raw.strip('<>')}>")  # a shell makes the brackets a nuisance
        return [*([shown[2]] if shown else []), *map(self._hash, spellings)]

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
        return Scan(json, view, [], allowed, {}, _NONE, Masked(json, _NONE), encoded=encoded_texts(view))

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
            return Scan(snapshot, view, matches, (), {}, _NONE, Masked(snapshot, _NONE))
        allowed = [f for f in matches if f.kind == ALLOWED] if self._privacy.allow_keys else []
        matches = self._without_exceptions(view, matches, allowed)
        by_shape = {(f.start, f.end) for f in matches if f.by_shape and f.kind not in _SHAPED_BY_SEPARATORS}
        patterns: Patterns = {}
        handles: set[str] = set()
        has_secret = False
        for match in matches:
            text = view.text[match.start : match.end]
            handles.update(self._handles(match, view))
            has_secret = has_secret or match.kind in _NEVER_SEALED
            has_room = len(patterns) < MOST_PATTERNS or match.kind in FREE_TEXT
            if has_room and (match.start, match.end) not in by_shape:
                patterns |= patterns_of(match.kind, text)
                if match.kind in FREE_TEXT:
                    raw = view.raw[view.in_raw(match.start) : view.in_raw(match.end)]
                    patterns |= patterns_of_letters(match.kind, text, raw)
        for name in split_names(matches, view):
            handles.update(self._short_handles("name", name))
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
        added = [self._handles(f, view) for f in ranges if f.kind != CONFIDENTIAL]
        return Masked(splice(view.raw, self._edits(view, ranges)).encode(), scan.handles.union(*added))

    def _edits(self, view: NormalizedText, ranges: Iterable[Match]) -> list[tuple[int, int, str]]:
        edits = [
            (f.start, f.end, pseudonym(f.kind, (f.handles or self._handles(f, view))[0])) for f in ranges
        ]
        return (
            [(view.in_raw(start), view.in_raw(end), text) for start, end, text in edits]
            if view.is_shifted
            else edits
        )

    def _handles(self, match: Match, view: NormalizedText) -> tuple[str, ...]:
        if match.handles:
            return match.handles
        if match.spelling:
            match.handles = (self._hash(match.spelling),)
        else:
            text = view.text[match.start : match.end]
            match.handles = (self._short_handles if len(text) <= _SHORT else self._handles_of)(
                match.kind, text
            )
        return match.handles

    def _handles_of(self, kind: str, text: str) -> tuple[str, ...]:
        """Return the value's own handle, then any others that a search should find it by."""
        own = self._hash(spelling(kind, text))
        return (own, *map(self._hash, parts_of_name(text))) if kind == "name" else (own,)

    def _as_text(self, text: str, scan: Scan, known: KnownValues) -> tuple[str, Collection[str]]:
        known.learn(scan)
        masked = self.mask(scan, known)
        if masked.json is scan.snapshot:
            return text, _NONE
        return msgspec.json.decode(masked.json, type=str), masked.handles


def _with_joined(snapshot: bytes, scan_one: _ScanOne) -> Scan:
    joined, streamed = join_stream(snapshot)
    if not streamed:
        return scan_one(snapshot, None)
    if streamed is Streamed.AS_TOKENS:
        scan_one = partial(_scan_tokens, scan_one)
    whole = scan_one(joined, None)
    whole.streamed = streamed
    scan = scan_one(snapshot, whole)
    apart = {} if streamed >= Streamed.SURELY else scan.patterns  # half a name is not a name
    scan.joined, scan.streamed, scan.patterns = whole, streamed, apart | whole.patterns
    scan.may_withhold |= whole.may_withhold
    return scan


def _scan_tokens(scan_one: _ScanOne, json: bytes, joined: Scan | None) -> Scan:
    scan = scan_one(without_token_keys(json), joined)
    scan.snapshot, scan.view.raw, scan.alone = (
        json,
        json.decode(),
        None if scan.matches else Masked(json, _NONE),
    )
    return scan


def _letters(texts: Counter[str]) -> int:
    return sum(sum(map(str.isalnum, text)) * count for text, count in texts.items())


def _as_kind(name: str) -> str:
    kind = re.sub(r"[^a-z0-9]+", "_", name.lower()).lstrip("_0123456789")[:40]
    return "private" if kind in ("", ALLOWED) else kind
