"""Recognises a confidential tool's text when it appears again, in any escaping, whole or in part."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import compress
from typing import Any
from zlib import crc32

import msgspec

from backtrail.privacy.detect.encoded import encoded_bytes
from backtrail.privacy.detect.match import Match, word_set
from backtrail.privacy.figure_spellings import figure_spellings, is_a_year
from backtrail.privacy.normalized_text import NormalizedText
from backtrail.privacy.streams import BYTES_KEY, TEXT_KEYS

CONFIDENTIAL = "confidential"
QUOTED_WORDS = 4  # this many words in a row are a quotation
MOST_PHRASES = 400_000  # past this, every such row of words counts as one

_WORD = re.compile(r"[A-Za-z0-9]+|[\x80-\xff]")
_NOISE = re.compile(r"[^\w\s!-~]")
_MARKUP = re.compile(
    r"</?(?:(?P<inline>a|b|i|u|em|strong|span|mark|code)\b|[A-Za-z])[^<>]{0,2000}+>|\]\([^()\n]{1,2000}+\)"
)
_FIELD_NAME = re.compile(r"[a-z_][A-Za-z_]*\d{0,2}").fullmatch
_CODE = re.compile(r"\d{5,}|(?=[a-z]*\d)(?=\d*[a-z])\w{6,}").fullmatch  # an amount or a code
_PROTOCOL = word_set("""
    text true false none null user tool assistant system function error success result content
""")
_ENCODINGS = ("utf-8", "cp1250", "cp1252", "cp1254")  # the agent may decode a file with any of them
_MOST_NOISE = 0.1
_SHORTEST_VALUE = 4
_LONGEST_ID = 36
_LONGEST_TAIL = 100
# The last two bits of a phrase's hash say where it counts. A very short value counts only after its key, or,
# if it has none, as a whole string. A field that many records share counts only beside another quotation.
_BESIDE_ANOTHER, _ANYWHERE, _AFTER_KEY, _WHOLE = range(4)
_IS_SHARED = re.compile(
    r"currency [a-z]{3}|(?:status|state) (?:active|inactive|approved|pending|completed?|done|open|closed|new"
    r"|draft|ok|success|found|paid|sent|confirmed|processing|published)"
).fullmatch
_OVERFLOWED = -1
_WORD_FILTERS = 4096  # as many again mark the words that start a phrase shorter than a quotation
_ANY_LENGTH = range(1, QUOTED_WORDS + 1)

Phrase = tuple[str, ...]
Leaf = tuple[str | None, Any]  # a key and its value


class Confidential:
    """Stores hashes of confidential phrases, never the text. They are the same in every process."""

    def __init__(self) -> None:
        self.hashes: set[int] = set()
        self.unsaved: list[int] = []

    def add(self, snapshot: bytes, *, tiny_too: bool, only_phrases: bool) -> None:
        leaves = list(_leaves(msgspec.json.decode(snapshot), None))
        fields = list(map(_shared_field, leaves))
        shared = set(filter(None, fields))
        others = [leaf for leaf, field in zip(leaves, fields, strict=True) if not field]
        if shared and any(_is_distinctive(_plain_words(_plain(value))) for _, value in others):
            self.learn(each for field in shared for each in _hashes_of_shared(field))
            leaves = others
        self._add(leaves, tiny_too, only_phrases)
        self._add(_whole_texts(leaves), tiny_too, only_phrases=True)
        self._add(_as_displayed(leaves), tiny_too, only_phrases=True)

    def _add(self, leaves: Iterable[Leaf], tiny_too: bool, only_phrases: bool) -> None:
        for key, value in leaves:
            words = _plain_words(plain := _plain(value))
            if len(self.hashes) + len(words) > MOST_PHRASES:
                self.learn([_OVERFLOWED])
                return
            if len(words) >= QUOTED_WORDS or (not only_phrases and (tiny_too or _is_distinctive(words))):
                self.learn(_hashes_of(_plain_words(_plain(key))[-1:] if key else (), words))
                for spelling in figure_spellings(plain):
                    self.learn(_hashes_of((), _plain_words(spelling)))

    def add_quotation(self, plain: str) -> None:
        self.learn(_hashes_of((), _plain_words(plain)))

    def learn(self, hashes: Iterable[int]) -> None:
        new = set(hashes) - self.hashes
        self.hashes |= new
        self.unsaved += new

    def phrases(self) -> set[int]:
        """Return the hashes without the bits that say where each counts."""
        return {each | _WHOLE for each in self.hashes}

    def word_filters(self) -> list[int]:
        return list(self.hashes.intersection(range(2 * _WORD_FILTERS)))

    def find(self, plain: str) -> Iterator[Match]:
        found = list(_WORD.finditer(plain))
        words = tuple(word[0].lower() for word in found)
        current: Match | None = None
        quoted = list(self._quoted(words, found, plain))
        for first, last, _ in quoted if any(is_enough for *_, is_enough in quoted) else ():
            start, end = found[first].start(), found[last].end()
            if current and (start <= current.end or not plain[current.end : start].strip(" \n.,")):
                current.end = max(current.end, end)
                continue
            if current:
                yield current
            current = Match(start, end, CONFIDENTIAL)
        if current:
            yield current

    def unfinished(self, plain: str) -> int | None:
        """Return where a quotation may start that the end of the text cuts too short to be recognised."""
        words = list(_WORD.finditer(plain, max(len(plain) - _LONGEST_TAIL, 0)))[-QUOTED_WORDS:]
        start = words.pop().start() if self.hashes and words and words[-1].end() == len(plain) else None
        for word in reversed(words[1 - QUOTED_WORDS :]):
            if _word_filter(word[0].lower()) not in self.hashes:
                break
            start = word.start()
        return start

    def _quoted(
        self, words: Phrase, found: Sequence[re.Match[str]], plain: str
    ) -> Iterator[tuple[int, int, bool]]:
        """Yield the indexes of the first and last word of each known phrase, and whether it counts alone."""
        hashes = self.hashes
        overflowed = _OVERFLOWED in hashes
        filters = {word: _word_filter(word) for word in set(words)}
        possible = {word for word, bits in filters.items() if overflowed or bits in hashes}
        short = {word for word in possible if filters[word] + _WORD_FILTERS in hashes}
        for at in compress(range(len(words)), map(possible.__contains__, words)):
            for count in _ANY_LENGTH if words[at] in short else (QUOTED_WORDS,):
                row, last = words[at : at + count], at + count - 1
                if len(row) < count or not possible.issuperset(row):
                    break
                phrase = _hash(row)
                start, end = found[at].start(), found[last].end()
                if phrase | _ANYWHERE in hashes or (
                    overflowed and count == QUOTED_WORDS and '"' not in plain[start:end]
                ):
                    yield at, last, True
                elif phrase | _AFTER_KEY in hashes and last > at:
                    yield at + 1, last, True
                elif phrase | _BESIDE_ANOTHER in hashes and last > at:
                    yield at + 1, last, False
                elif phrase | _WHOLE in hashes and plain[start - 1] == plain[end : end + 1] == '"':
                    yield at, last, True


def short_phrase_of(plain: str) -> int:
    """Return the hash by which a confidential field or code is recognised anywhere."""
    return _hash(_plain_words(plain)) | _ANYWHERE


def phrases_in(plain: str) -> set[int]:
    """Return the hash of each row of words by which a quotation could be recognised, as `phrases` has it."""
    words = _plain_words(plain)
    rows = {words[at : at + count] for count in _ANY_LENGTH for at in range(len(words))}
    return {_OVERFLOWED, *(_hash(row) | _WHOLE for row in rows)}


def _hashes_of(key: Phrase, words: Phrase) -> Iterator[int]:
    yield from map(_word_filter, key + words)
    for code in filter(_CODE, words):
        yield from _short_phrase((code,), _ANYWHERE)
    if len(words) >= QUOTED_WORDS:
        rows = range(len(words) - QUOTED_WORDS + 1)
        yield from (_hash(words[at : at + QUOTED_WORDS]) | _ANYWHERE for at in rows)
    elif _is_distinctive(words):
        yield from _short_phrase(words, _ANYWHERE)
    elif key and key != ("type",) and key != ("role",):
        yield from _short_phrase(key + words, _AFTER_KEY)
    elif words and not key:
        yield from _short_phrase(words, _WHOLE)


def _shared_field(leaf: Leaf) -> str | None:
    """Return the words of a field such as "status": "approved", which says nothing without its record."""
    key, value = leaf
    field = f"{key} {value}".lower() if type(value) is str and len(value) < _LONGEST_ID else ""
    return field if _IS_SHARED(field) else None


def _hashes_of_shared(field: str) -> Iterator[int]:
    yield from map(_word_filter, words := tuple(field.split()))
    yield from _short_phrase(words, _BESIDE_ANOTHER)


def _short_phrase(words: Phrase, where: int) -> tuple[int, int]:
    return _hash(words) | where, _word_filter(words[0]) + _WORD_FILTERS


def _hash(words: Phrase) -> int:
    return int.from_bytes(blake2b(" ".join(words).encode(), digest_size=7).digest()) << 2


def _word_filter(word: str) -> int:
    """Return a few bits of a word: enough to skip most others, and too few to tell which it is."""
    return crc32(word.encode()) % _WORD_FILTERS


def _is_distinctive(words: Phrase) -> bool:
    """Return whether a field's value is distinctive enough to be recognised without its key."""
    text = "".join(words)
    return len(text) >= _SHORTEST_VALUE and not (_PROTOCOL.issuperset(words) or is_a_year(text))


def _plain(value: Any) -> str:
    return NormalizedText(msgspec.json.encode(value)).plain


def _plain_words(plain: str) -> Phrase:
    return tuple(word.lower() for word in _WORD.findall(plain))


def _whole_texts(leaves: list[Leaf]) -> Iterator[Leaf]:
    """Yield the strings under each key as one text, and all bytes as another, since chunks split words."""
    pieces, data = defaultdict(list), bytearray()
    for key, value in reversed(leaves):
        if isinstance(value, str):
            if key == BYTES_KEY:
                data += value.encode()
            elif key is None or len(value) > _LONGEST_ID:
                data += encoded_bytes(value)
            if key is None or key in TEXT_KEYS:
                pieces[key].append(value)
    yield from ((key, "".join(own)) for key, own in pieces.items() if len(own) > 1)
    readings = {data.decode(encoding, "replace") for encoding in _ENCODINGS}
    yield from ((None, text) for text in readings if _is_text(text))


def _as_displayed(leaves: list[Leaf]) -> Iterator[Leaf]:
    """Yield each text that has tags or Markdown links without them, which is how a model quotes it."""
    for key, value in leaves:
        if isinstance(value, str) and (shown := _MARKUP.sub(_gap_for, value)) != value:
            yield key, shown


def _gap_for(markup: re.Match[str]) -> str:
    return "" if markup["inline"] else " "


def _is_text(decoded: str) -> bool:
    """Return whether it has few odd signs. Ids and names also pass for base64, but decode to noise."""
    return len(_NOISE.findall(decoded)) < len(decoded) * _MOST_NOISE


def _leaves(value: Any, key: str | None) -> Iterator[Leaf]:
    """Yield each string, number and boolean with its key, last first. JSON inside a string is parsed too."""
    pending = [(key, value)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, dict):
            pending += value.items()
            pending += [(None, name) for name in value if not (_FIELD_NAME(name) or name == BYTES_KEY)]
        elif isinstance(value, list):
            pending += [(key, item) for item in value]
        elif isinstance(value, str) and (inner := _opened(value)) is not None:
            pending.append((key, inner))
        elif value is not None:
            yield key, value


def _opened(text: str) -> Any:
    try:
        return msgspec.json.decode(text) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None
