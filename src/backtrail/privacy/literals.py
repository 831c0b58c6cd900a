"""Finds many literal strings in one pass."""

from collections.abc import Iterable, Iterator, Sequence

from ahocorasick_rs import BytesAhoCorasick, Implementation

_WINDOW = 1 << 18  # hits come as a list, so a large text is searched in windows


class Literals:
    """Unlike Hyperscan and RE2, this engine gives all hits in one call. They take the GIL back for each
    hit, and beside a busy agent every such time can cost the writer a whole switch interval.
    """

    def __init__(self, patterns: Sequence[bytes], *, lasting: bool = False) -> None:
        kind = Implementation.DFA if lasting else Implementation.ContiguousNFA
        self.patterns = patterns
        self._find = BytesAhoCorasick(patterns, implementation=kind).find_matches_as_indexes

    def find(self, text: bytes) -> Iterable[tuple[int, int, int]]:
        """The index of the pattern, the start and the end of every hit, overlapping ones too."""
        return self._find(text, True) if len(text) <= _WINDOW else self._find_in_windows(text)

    def _find_in_windows(self, text: bytes) -> Iterator[tuple[int, int, int]]:
        longest = max(map(len, self.patterns))
        for offset in range(0, len(text), _WINDOW):
            for index, start, end in self._find(text[offset : offset + _WINDOW + longest], True):
                if start < _WINDOW:
                    yield index, offset + start, offset + end
