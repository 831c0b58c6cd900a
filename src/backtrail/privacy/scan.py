"""Defines what scanning and masking a snapshot give, and scans a streamed value both whole and in pieces."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct

from backtrail.privacy.detect.match import Match
from backtrail.privacy.normalized_text import NormalizedText
from backtrail.privacy.patterns import Patterns
from backtrail.privacy.streams import Streamed, join_stream, without_token_keys

NO_HANDLES: frozenset[str] = frozenset()


class Masked(Struct, gc=False):
    json: bytes
    handles: frozenset[str]
    mentions: frozenset[str] | None = None  # see `Handles.mentions`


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


def with_joined(snapshot: bytes, scan_one: _ScanOne) -> Scan:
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
        None if scan.matches else Masked(json, NO_HANDLES),
    )
    return scan
