"""Assembles a text from the pieces that a generator yields."""

from collections import defaultdict
from collections.abc import Hashable

SOURCE_KEYS = ("node", "langgraph_node", "agent", "author", "name", "source", "channel", "event", "type")
"""The fields of a chunk that tell which of several texts it belongs to."""

_CURSORS = "▌▍▎▏▋▊█●⬤"
_SHORTEST_FIRST, _LONGEST_TOKEN = 3, 16  # characters


def without_cursor(piece: str) -> str:
    """Remove the block that a chat interface puts at the end of a text that is still being written."""
    return (piece[-1:] in _CURSORS and piece.rstrip(_CURSORS).rstrip(" ")) or piece


class GrowingText:
    """Joins the pieces of one text. Each may be an addition, or all of the text so far."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.length = 0
        self._has_grown = False  # whether the last piece replaced others

    def add(self, piece: str) -> None:
        pieces = self.pieces
        if not piece or (len(piece) == self.length and len(pieces) > 2 and piece == "".join(pieces)):
            return  # the last event may repeat all the tokens
        if pieces and (typed := without_cursor(pieces[-1])) != pieces[-1] and piece.startswith(typed):
            self.length -= len(pieces[-1]) - len(typed)
            pieces[-1] = typed
        self._has_grown = bool(pieces) and piece.startswith(pieces[-1]) and self._is_all_so_far(piece)
        while self._has_grown and pieces and piece.startswith(pieces[-1]):
            self.length -= len(pieces.pop())
        pieces.append(piece)
        self.length += len(piece)

    def _is_all_so_far(self, piece: str) -> bool:
        """Tell a longer version of the last piece from a token that starts alike, as " in" and " inside"."""
        *earlier, last = self.pieces[-2:]
        if self._has_grown or piece == last or not any(map(str.isalnum, last[:_LONGEST_TOKEN])):
            return self._has_grown
        if not earlier:
            return len(last) >= _SHORTEST_FIRST
        return len(last) > _LONGEST_TOKEN or (last != earlier[0] and last.startswith(earlier[0]))


class InterleavedTexts:
    """Keeps the texts of different sources apart, since their tokens may arrive in turns."""

    def __init__(self) -> None:
        self._texts: defaultdict[Hashable, GrowingText] = defaultdict(GrowingText)

    def add(self, piece: str, source: Hashable = None) -> None:
        if piece:
            self._texts[source].add(piece)

    def pieces(self) -> list[str]:
        return [piece for text in self._texts.values() for piece in text.pieces]

    def whole(self) -> str:
        """Return the texts in the order in which they began. No two share a word, unless both are tokens."""
        parts: list[str] = []
        was_token = True
        for text in self._texts.values():
            joined, is_token = "".join(text.pieces), len(text.pieces) == 1
            if joined in parts:  # an event that ends a message often repeats it
                continue
            if parts and not (was_token and is_token) and (parts[-1][-1] + joined[0]).isalnum():
                parts.append("\n")
            parts.append(joined)
            was_token = is_token
        return "".join(parts)
