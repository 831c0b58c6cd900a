"""Normalises a snapshot for the detectors, undoing escapes and accents, and maps positions back."""

import html
import re
from bisect import bisect_right
from functools import lru_cache

import msgspec
from anyascii import anyascii

from backtrail.privacy.pseudonyms import PSEUDONYM

MASKED = "\x01"  # fills the place of a pseudonym, so that masking masked text changes nothing
JSON_ESCAPE = re.compile(r"\\(?:u.{4}|.)")

_ASCII = bytes(range(128))
_FEW_LETTERS = 40  # up to here, one `replace` for each beats `translate`
_INVISIBLE = "\u00ad\u0300-\u036f\u200b-\u200f\u2060\ufe0f\ufeff"
_ENTITY = r"&(?:#\d{2,6}|#x[0-9a-fA-F]{2,5}|amp|quot|apos|lt|gt|nbsp|commat);"
_ESCAPE = re.compile(
    rf"(?=[\\%[&{_INVISIBLE}])(?!\\\")(?:"  # rules out most places at once
    # A terminal's control sequence would join its last letter to the value after it.
    r"(?:(?<!\\)\\++(?:u001[bB]|x1[bB]|033|e)|%1[bB])(?:(?:\[|%5[bB])(?:[\d;:?]|%3[bB]){0,30}[A-Za-z]|\(B)"
    r"|\[\d{1,2}(?:;\d{1,3}){0,5}m(?![] ,])"  # a colour code that lost its escape character
    r"|(?<!\\)\\++(?:u(?P<high>[dD][89abAB][0-9a-fA-F]{2})\\++u(?P<low>[dD][c-fC-F][0-9a-fA-F]{2})"
    r"|u(?P<unit>[0-9a-fA-F]{4})|(?P<mark>[/']))|(?P<blank>(?<!\\)\\[bf])"
    r"|(?P<bytes>(?:(?<!\\)\\++x|%(?:25)?)(?:[0-7][0-9a-fA-F]|[c-fC-F][0-9a-fA-F]"
    r"(?:(?:\\++x|%(?:25)?)[89abAB][0-9a-fA-F]){1,3}))"
    rf"|(?P<entity>{_ENTITY})|[{_INVISIBLE}]+)"
)
_ESCAPED = re.compile(r"\\([ux/'bfnrt0e])").findall
_BLANKS = {"n": " \n", "t": " \t", "r": "  "}
_PERCENT = re.compile("%[0-9a-fA-F]{2}").search
_HAS_ENTITY = re.compile(_ENTITY).search
_HAS_INVISIBLE = re.compile(f"[{_INVISIBLE}]").search
_BEFORE_BLANK = re.compile(r"\\(?<!\\\\)\\*+(?= )")
_NOTHING: set[str] = set()
_HARMLESS = str.maketrans({'"': "'", "\\": " ", MASKED: " "})


class NormalizedText:
    """A snapshot without escapes (`text`) and also without accents (`plain`). Both have the same length.

    Quotes keep their backslashes, which tell how deep in nested JSON they are.
    """

    __slots__ = ("_ends", "_raw_ends", "has_tags", "labelled", "plain", "raw", "reached", "text")

    def __init__(self, snapshot: bytes) -> None:
        self.raw = text = snapshot.decode()
        self.reached: dict[object, int] = {}  # how far each reader got, so that none reads a stretch twice
        self.labelled: list[
            tuple[int, int, str]
        ] = []  # the short strings that their keys give away, in order
        self._ends: list[int] | None = None
        foreign = "" if text.isascii() else snapshot.translate(None, _ASCII).decode()
        escaped = set(_ESCAPED(text)) if "\\" in text else _NOTHING
        if (
            (escaped and not escaped <= _BLANKS.keys())
            or ("%" in text and _PERCENT(text))
            or ("&" in text and _HAS_ENTITY(text))
            or (foreign and _HAS_INVISIBLE(foreign))
        ):
            text = self._unescape(text)
            foreign = text.encode().translate(None, _ASCII).decode()
        if escaped:
            for letter in escaped & _BLANKS.keys():
                text = text.replace("\\" + letter, _BLANKS[letter])
            if "\\ " in text:
                text = _BEFORE_BLANK.sub(lambda run: " " * len(run[0]), text)
        self.has_tags = "<" in text
        if self.has_tags:
            text = PSEUDONYM.sub(lambda pseudonym: MASKED * len(pseudonym[0]), text)
        self.text = text
        self.plain = _fold_letters(text, set(foreign)) if foreign else text

    @property
    def is_shifted(self) -> bool:
        """Whether positions in the text differ from those in the snapshot."""
        return self._ends is not None

    def label_at(self, position: int) -> str | None:
        """Return the kind of the value at a position, if its key has told. It then needs no closer look."""
        place = bisect_right(self.labelled, (position + 1,))
        return self.labelled[place - 1][2] if place and position < self.labelled[place - 1][1] else None

    def in_raw(self, position: int) -> int:
        if self._ends is None:
            return position
        last = bisect_right(self._ends, position) - 1
        return self._raw_ends[last] + position - self._ends[last]

    def _unescape(self, text: str) -> str:
        """Undo the escapes that shorten the text, and record where each ends in both texts."""
        ends, raw_ends = self._ends, self._raw_ends = [0], [0]

        def undo(escape: re.Match[str]) -> str:
            character = _meaning(escape[0])
            ends.append(ends[-1] + escape.start() - raw_ends[-1] + len(character))
            raw_ends.append(escape.end())
            return character

        return _ESCAPE.sub(undo, text)


@lru_cache(maxsize=4096)
def _meaning(escape: str) -> str:
    """Return the character that an escape stands for, or an empty string."""
    parts = _ESCAPE.match(escape)
    assert parts is not None
    if parts["high"]:
        character = bytes.fromhex(parts["high"] + parts["low"]).decode("utf-16-be")
    elif parts["unit"]:
        character = bytes.fromhex(parts["unit"]).decode("utf-16-be", "replace")
    elif parts["bytes"]:
        pairs = re.findall(r"(?:x|%(?:25)?)([0-9a-fA-F]{2})", escape)
        character = bytes.fromhex("".join(pairs)).decode(errors="replace")[0]
    elif parts["entity"]:
        character = html.unescape(escape)
    else:
        character = parts["mark"] or (" " if parts["blank"] else "")
    return "" if _HAS_INVISIBLE(character) else character.translate(_HARMLESS)


def viewed(text: str) -> str:
    """Return a text as the detectors see it."""
    return NormalizedText(quoted(text)).text[1:-1]


def quoted(text: str) -> bytes:
    """Return the snapshot of a string."""
    return msgspec.json.encode(text if text.isascii() else text.encode(errors="replace").decode())


def embedded_json(text: str) -> bytes | None:
    """Return the object or list that a text holds, without its spacing. Nothing else in it is changed."""
    if text.startswith(("{", "[")):
        try:
            return msgspec.json.format(text.encode(), indent=-1)
        except (ValueError, RecursionError):
            pass
    return None


def fold(text: str) -> str:
    """Reduce each character to one byte: `Łukasz Işık` becomes `Lukasz Isik`."""
    return text if text.isascii() else _fold_letters(text, {c for c in text if not c.isascii()})


def _fold_letters(text: str, foreign: set[str]) -> str:
    if len(foreign) > _FEW_LETTERS or not all(map(str.isascii, map(_folded, foreign))):
        return text.translate({ord(character): _folded(character) for character in foreign})
    for character in foreign:
        text = text.replace(character, _folded(character))
    return text


@lru_cache(maxsize=16384)
def _folded(character: str) -> str:
    """Fold one character. Caseless scripts map above ASCII, where no word boundary is required."""
    spelling = anyascii(character)
    if character.isalpha():
        if not (character.isupper() or character.islower()):
            return chr(128 + ord(character) % 128)
        letter = spelling[:1] if spelling[:1].isalpha() else "x"
        return letter.upper() if character.isupper() else letter.lower()
    return spelling.translate(_HARMLESS) if len(spelling) == 1 else "~"
