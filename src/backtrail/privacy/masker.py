"""Turns the personal data and credentials in a snapshot (compact JSON) into keyed pseudonyms."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from fnmatch import translate
from functools import lru_cache

import msgspec
from msgspec import Struct

from backtrail.privacy.canonical import parts_of_name, spelling, spellings_to_search
from backtrail.privacy.confidential import CONFIDENTIAL
from backtrail.privacy.detect.encoded import encoded_texts
from backtrail.privacy.detect.match import ALLOWED, SECRET, Match
from backtrail.privacy.detect.scanner import matches_of, scanner_for
from backtrail.privacy.detect.tracebacks import paths_and_hosts
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.normalized_text import MASKED, NormalizedText, quoted
from backtrail.privacy.overlaps import outside, resolve_overlaps, split_names
from backtrail.privacy.patterns import Patterns, patterns_of
from backtrail.privacy.pseudonyms import PSEUDONYM, keyed_hash, pseudonym
from backtrail.privacy.splice import splice
from backtrail.settings import Privacy

_NEVER_SEALED = (SECRET, CONFIDENTIAL)
_SHORT = 200  # strings up to this length are cached
_FRAME = re.compile(r"[\w.<>-]+:[\w.<> ]+:\d+").fullmatch
_NONE: frozenset[str] = frozenset()


class Masked(Struct, gc=False):
    json: bytes
    handles: frozenset[str]


class DetectedValue(Struct, frozen=True):
    """One replaced stretch of a snapshot."""

    kind: str
    text: str  # with escapes undone
    start: int  # in the decoded snapshot
    end: int
    pseudonym: str


class Scan(Struct, gc=False):
    """What a snapshot shows by itself, whatever run it is in."""

    snapshot: bytes
    view: NormalizedText
    findings: list[Match]
    allowed: tuple[Match, ...]
    lessons: Patterns
    handles: frozenset[str]
    alone: Masked | None = None
    latest: tuple[object, Masked] | None = None  # with the state of the memory it was masked under


class Masker:
    def __init__(self, secret: bytes, privacy: Privacy) -> None:
        self._privacy = privacy
        self._hash = keyed_hash(secret)
        self._patterns = {_as_kind(kind): re.compile(source) for kind, source in privacy.patterns.items()}
        self._is_allowed = re.compile("|".join(map(translate, privacy.allow_values)) or "(?!)", re.I).match
        self._scan_short = lru_cache(maxsize=8192)(self._scan_text)
        self._short_handles = lru_cache(maxsize=4096)(self._handles_of)

    def scan(self, snapshot: bytes, keys: tuple[str, ...] = ()) -> Scan:
        """`keys` are further keys whose values are private."""
        view = NormalizedText(snapshot)
        findings = scanner_for(self._privacy.keys + keys, self._privacy.allow_keys).find(view)
        for start, end, text in encoded_texts(view):
            findings += self._in_encoded(start, end, text, keys)
        return self._scan(snapshot, view, findings)

    def mask(self, scan: Scan, memory: KnownValues) -> Masked:
        state = memory.state
        if state is None:
            return self._alone(scan)
        if (latest := scan.latest) and latest[0] is state:
            return latest[1]
        known = self._known(scan, memory)
        masked = self._masked(scan, scan.findings + known) if known else self._alone(scan)
        scan.latest = state, masked
        return masked

    def sealable(self, scan: Scan, memory: KnownValues) -> bytes:
        """The raw snapshot, with only credentials and confidential text replaced."""
        findings = scan.findings + self._known(scan, memory) if memory.withholds else scan.findings
        withheld = [finding for finding in findings if finding.kind in _NEVER_SEALED]
        return self._masked(scan, withheld).json if withheld else scan.snapshot

    def text(self, text: str, memory: KnownValues) -> tuple[str, Collection[str]]:
        scan = self._scan_short(text) if len(text) <= _SHORT else self._scan_text(text)
        if memory.state is None and not scan.findings:
            return text, _NONE
        return self._as_text(text, scan, memory)

    def error_text(self, text: str, memory: KnownValues) -> tuple[str, Collection[str]]:
        """Like `text`, and without paths and hosts. A `module:function:line` frame stays as it is."""
        return (text, _NONE) if _FRAME(text) else self._as_text(text, self.scan_error(text), memory)

    def scan_error(self, text: str) -> Scan:
        """Learn this first, and the error's paths and hosts are also masked where a model is told of it."""
        scan = self._scan_text(text)
        return self._scan(scan.snapshot, scan.view, [*scan.findings, *paths_and_hosts(scan.view)])

    def identity(self, value: str, memory: KnownValues) -> tuple[str, Collection[str]]:
        """A run's user: always a pseudonym, and the same one as elsewhere if it is an email or a name."""
        masked, handles = self.text(value, memory)
        if PSEUDONYM.fullmatch(masked):
            return masked, handles
        handle = self._hash(spelling("user", value))
        return pseudonym("user", handle), {handle, *handles}

    def handles(self, raw: str) -> list[str]:
        """Every handle that a typed value may be indexed under. A pseudonym gives the start of its own."""
        raw = raw.strip()
        text = NormalizedText(quoted(raw)).text[1:-1]
        spellings = dict.fromkeys(spellings_to_search(text) if text.strip(MASKED) else ())
        shown = PSEUDONYM.fullmatch(f"<{raw.strip('<>')}>")  # a shell makes the brackets a nuisance
        return [*([shown[2]] if shown else []), *map(self._hash, spellings)]

    def found(self, scan: Scan, memory: KnownValues) -> list[DetectedValue]:
        """What `mask` replaces, in order."""
        view = scan.view
        return [
            DetectedValue(finding.kind, view.text[finding.start : finding.end], *edit)
            for finding in resolve_overlaps(scan.findings + self._known(scan, memory), view.plain)
            for edit in self._edits(view, [finding])
        ]

    def substitute(self, scan: Scan, memory: KnownValues, stand_in: Callable[[DetectedValue], str]) -> bytes:
        """Like `mask`, with other text in place of each pseudonym."""
        edits = ((f.start, f.end, quoted(stand_in(f)).decode()[1:-1]) for f in self.found(scan, memory))
        return splice(scan.view.raw, edits).encode()

    def _in_encoded(self, start: int, end: int, text: str, keys: tuple[str, ...]) -> list[Match]:
        """All of the base64 goes, under the pseudonym of the gravest value in it."""
        inner = self.scan(quoted(text), keys)
        if not inner.findings:
            return []
        gravest = max(inner.findings, key=lambda finding: finding.kind == SECRET)
        spelt = gravest.spelling or spelling(gravest.kind, inner.view.text[gravest.start : gravest.end])
        return [Match(start, end, gravest.kind, by_shape=True, spelling=spelt)]

    def _scan_text(self, text: str) -> Scan:
        return self.scan(quoted(text))

    def _scan(self, snapshot: bytes, view: NormalizedText, findings: list[Match]) -> Scan:
        if self._patterns:
            findings += matches_of(self._patterns, view)
        if not findings:
            return Scan(snapshot, view, findings, (), {}, _NONE, Masked(snapshot, _NONE))
        allowed = [f for f in findings if f.kind == ALLOWED] if self._privacy.allow_keys else []
        findings = self._without_exceptions(view, findings, allowed)
        by_shape = {(finding.start, finding.end) for finding in findings if finding.by_shape}
        lessons: Patterns = {}
        handles: set[str] = set()
        for finding in findings:
            text = view.text[finding.start : finding.end]
            handles.update(self._handles(finding, text))
            if (finding.start, finding.end) not in by_shape:
                lessons |= patterns_of(finding.kind, text)
        for name in split_names(findings, view):
            handles.update(self._short_handles("name", name))
            lessons |= patterns_of("name", name)
        return Scan(snapshot, view, findings, tuple(allowed), lessons, frozenset(handles))

    def _without_exceptions(
        self, view: NormalizedText, findings: list[Match], allowed: list[Match]
    ) -> list[Match]:
        if self._privacy.allow_values:
            allowed = allowed + [f for f in findings if self._is_allowed(view.text[f.start : f.end])]
        if not allowed:
            return findings
        vital = [f for f in findings if f.kind in _NEVER_SEALED]
        return vital + outside(findings, allowed)

    def _known(self, scan: Scan, memory: KnownValues) -> list[Match]:
        known = memory.find(scan.view) if memory.state else []
        return known and self._without_exceptions(scan.view, known, list(scan.allowed))

    def _alone(self, scan: Scan) -> Masked:
        scan.alone = scan.alone or self._masked(scan, scan.findings)
        return scan.alone

    def _masked(self, scan: Scan, findings: list[Match]) -> Masked:
        view, handles = scan.view, scan.handles
        stretches = resolve_overlaps(findings, view.plain)
        if len(findings) > 1 or findings is not scan.findings:
            more = (self._handles(f, view.text[f.start : f.end]) for f in stretches if f.kind != CONFIDENTIAL)
            handles = handles.union(*more)
        return Masked(splice(view.raw, self._edits(view, stretches)).encode(), handles)

    def _edits(self, view: NormalizedText, stretches: Iterable[Match]) -> Iterator[tuple[int, int, str]]:
        for finding in stretches:
            handle = self._handles(finding, view.text[finding.start : finding.end])[0]
            yield view.in_raw(finding.start), view.in_raw(finding.end), pseudonym(finding.kind, handle)

    def _handles(self, finding: Match, text: str) -> tuple[str, ...]:
        if finding.spelling:
            return (self._hash(finding.spelling),)
        return (self._short_handles if len(text) <= _SHORT else self._handles_of)(finding.kind, text)

    def _handles_of(self, kind: str, text: str) -> tuple[str, ...]:
        """The value's own handle, then any others that should find it."""
        own = self._hash(spelling(kind, text))
        return (own, *map(self._hash, parts_of_name(text))) if kind == "name" else (own,)

    def _as_text(self, text: str, scan: Scan, memory: KnownValues) -> tuple[str, Collection[str]]:
        memory.learn(scan)
        masked = self.mask(scan, memory)
        if masked.json is scan.snapshot:
            return text, _NONE
        return msgspec.json.decode(masked.json, type=str), masked.handles


def _as_kind(name: str) -> str:
    kind = re.sub(r"[^a-z0-9]+", "_", name.lower()).lstrip("_0123456789")[:40]
    return "private" if kind in ("", ALLOWED) else kind
