"""Replaces parts of a JSON text so that it stays valid JSON."""

import re
from collections.abc import Iterable, Iterator

_MAYBE_BARE = re.compile(r"[-+.,:\d\[\]{} eEtrufalsn]*").fullmatch
_BARE_CHARACTERS = "-+.0123456789eEtrufalsn"
_TOKEN = re.compile(r'"([^"]*+)"|[-+.\w]++')
_NESTED_KEY_END = re.compile(r'(\\+")[:,] ?\[{0,2}$').search


def splice(raw: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """Apply `edits`, which are sorted (start, end, text) triples whose text needs no escaping."""
    parts: list[str] = []
    done = 0
    strings: _Strings | None = None
    for edit in edits:
        start, end, _ = edit
        pieces: Iterable[tuple[int, int, str]] = (edit,)
        if raw.find('"', start, end) >= 0 or _MAYBE_BARE(raw, start, end):
            strings = strings or _Strings(raw)
            pieces = strings.pieces(*edit)
        for start, end, text in pieces:
            if raw[start - 1] == "\\" or raw.find("\\", max(start, end - 5), end) >= 0:
                strings = strings or _Strings(raw)
                start, end = strings.whole_escapes(start, end)
            if end > done:
                parts += raw[done:start], text
                done = end
    parts.append(raw[done:])
    return "".join(parts)


class _Strings:
    """Locates the strings and escapes of a JSON text. Positions must be asked for in rising order."""

    def __init__(self, raw: str) -> None:
        self._raw = raw
        self._marked = raw.replace("\\\\", "\\_").replace('\\"', "\\_")  # each \ left starts an escape
        self._position = 0
        self._inside = False

    def whole_escapes(self, start: int, end: int) -> tuple[int, int]:
        return self._escape_around(start)[0], self._escape_around(end)[1]

    def _escape_around(self, position: int) -> tuple[int, int]:
        start = self._marked.rfind("\\", max(position - 5, 0), position)
        end = start + (6 if self._marked[start + 1] == "u" else 2)
        return (start, end) if start >= 0 and end > position else (position, position)

    def pieces(self, start: int, end: int, text: str) -> Iterator[tuple[int, int, str]]:
        """Split an edit into one for each string or bare value that it touches."""
        marked = self._marked
        start = max(start, self._position)
        self._inside ^= marked.count('"', self._position, start) % 2 == 1
        self._position = start
        if self._inside:
            close = marked.find('"', start, end)
            if close < 0:
                yield start, end, self._quoted_if_nested(start, end, text)
                return
            if close > start:
                yield start, close, text
            start = close + 1
        while start < end and (token := _TOKEN.search(marked, start)) and token.start() < end:
            if token[1] is None:
                yield *self._whole_bare(*token.span()), f'"{text}"'
            elif token.start(1) < (stop := min(token.end(1), end)):
                yield token.start(1), stop, text
            start = token.end()

    def _whole_bare(self, start: int, end: int) -> tuple[int, int]:
        while start and self._marked[start - 1] in _BARE_CHARACTERS:
            start -= 1
        return start, end

    def _quoted_if_nested(self, start: int, end: int, text: str) -> str:
        """Quote the replacement of a number in nested JSON, so that the nested JSON stays valid."""
        key_end = _NESTED_KEY_END(self._raw, max(start - 20, 0), start)
        return f"{key_end[1]}{text}{key_end[1]}" if key_end and self._raw[end] in ",}]" else text
