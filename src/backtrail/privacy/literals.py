"""Finds many literal strings in one pass."""

from collections.abc import Iterable, Iterator, Sequence

from ahocorasick_rs import BytesAhoCorasick, Implementation

_WINDOW = 1 << 18  # hits come as a list, so a large text is searched in windows


class Literals:
    """An Aho-Corasick search that returns all hits in one call.

    Hyperscan and RE2 take the GIL again for each hit, which beside a busy thread costs a switch interval each
    time.
    """

    def __init__(self, patterns: Sequence[bytes], *, lasting: bool = False) -> None:
        kind = Implementation.DFA if lasting else Implementation.ContiguousNFA
        self.patterns = patterns
        self._find = BytesAhoCorasick(patterns, implementation=kind).find_matches_as_indexes

    def find(self, text: bytes) -> Iterable[tuple[int, int, int]]:
        """Return the pattern index, start and end of every hit, including overlapping ones."""
        return self._find(text, True) if len(text) <= _WINDOW else self._find_in_windows(text)

    def _find_in_windows(self, text: bytes) -> Iterator[tuple[int, int, int]]:
        longest = max(map(len, self.patterns))
        for offset in range(0, len(text), _WINDOW):
            for index, start, end in self._find(text[offset : offset + _WINDOW + longest], True):
                if start < _WINDOW:
                    yield index, offset + start, offset + end
