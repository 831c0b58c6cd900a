"""Scans values and their pieces, and keeps the recent scans within a bounded amount of memory."""

import sys

from backtrail.cache import LRUCache
from backtrail.privacy.masker import Masker
from backtrail.privacy.normalized_text import embedded_json
from backtrail.privacy.scan import Scan
from backtrail.processing.large_values import has_too_many_matches, scan_start
from backtrail.processing.message_pieces import split_message
from backtrail.processing.parsed_values import ParsedValue
from backtrail.trace.raw import Snapshot

_CACHED_BYTES = 8_000_000
_MOST_MATCHES, _LARGEST_VIEWED = 5000, 2**20  # past either, a scan is condensed


class _TooManyMatches(Exception):
    pass


class Scans:
    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._recent: LRUCache[object, Scan] = LRUCache(_CACHED_BYTES)
        self._large: tuple[object, Scan] | None = None  # the batch's latest that is too large for the cache

    def add_to(self, part: ParsedValue, is_message: bool) -> None:
        """Scan a decoded value: in pieces, whole, or only its start if it is too large to keep."""
        try:
            if not part.too_large:
                self._add(part, is_message)
        except _TooManyMatches:
            part.too_large = True
        if part.too_large:
            part.scans = [scan_start(self._masker, part.value, [part.snapshot], part.keys)]
        part.weight += sum(map(_weight_of, part.scans))

    def of(self, snapshot: Snapshot, keys: tuple[str, ...]) -> Scan:
        """Scan a value or a piece of one. Raises if it has too many personal values."""
        key = (snapshot, keys) if keys else snapshot
        scan = self._recent.get(key)
        if scan is None:
            if (large := self._large) and large[0] == key:
                return large[1]
            if has_too_many_matches(self._masker, snapshot, keys):
                raise _TooManyMatches
            scan = self._anew(snapshot, keys)
            if not self._recent.put(key, scan, _weight_of(scan)):
                self._large = key, scan
        return scan

    def end_batch(self) -> None:
        self._large = None

    def _anew(self, snapshot: Snapshot, keys: tuple[str, ...]) -> Scan:
        scan = self._masker.scan(snapshot, keys)
        is_heavy = len(scan.matches) > _MOST_MATCHES or len(snapshot) > _LARGEST_VIEWED
        return self._masker.condensed(scan, keys) if is_heavy and not scan.joined else scan

    def _add(self, part: ParsedValue, is_message: bool) -> None:
        value, keys = part.value, part.keys
        if self._masker.has_own_patterns:  # which may match the ids and the spacing that pieces leave out
            part.scans = [self.of(part.snapshot, keys)]
        elif type(value) is str and (inner := embedded_json(value)):
            part.scans, part.scan_whole = [self.of(inner, keys)], self._anew
        elif (
            is_message
            and (pieces := split_message(value))
            and _is_blank(skeleton := self.of(pieces.skeleton, keys))
        ):
            contents = [self.of(content, keys) for content in pieces.contents]
            part.scans = [skeleton, *contents, *map(self._masker.scan_short, pieces.ids)]
            part.scan_whole = self._anew
        else:
            part.scans = [self.of(part.snapshot, keys)]


def _weight_of(scan: Scan) -> int:
    """Return about how many bytes of memory a scan takes once it is masked."""
    text = scan.view.raw
    copies = 3 * len(scan.snapshot) + 5 * (sys.getsizeof(text) - len(text))  # one emoji widens all of it
    return 600 + copies + 500 * len(scan.matches) + 200 * len(scan.handles) + 120 * len(scan.patterns)


def _is_blank(skeleton: Scan) -> bool:
    """Return whether nothing around a message's pieces bears on how they are masked."""
    return not (skeleton.matches or skeleton.allowed or skeleton.again)
