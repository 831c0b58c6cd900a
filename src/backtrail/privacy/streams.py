"""Joins the pieces of a streamed text, so that a value that is split over several chunks can be masked.

A stream is a list of chunks in any shape, server-sent events, or JSON lines. Joining moves the whole text
into the first chunk, and leaves the other chunks empty but otherwise as they were.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from itertools import islice, pairwise

import msgspec

from backtrail.privacy.detect.lexicon import WordClass, look_up
from backtrail.privacy.detect.match import Match, word_set
from backtrail.privacy.literals import Literals
from backtrail.privacy.normalized_text import JSON_ESCAPE
from backtrail.streamed_text import SOURCE_KEYS, without_cursor

BYTES_KEY = "utf8_bytes"  # a snapshot has bytes that are text under this key
TEXT_KEYS = word_set(f"""
    content text response delta token chunk data completion output answer message value arguments args
    args_delta partial_json thinking reasoning reasoning_content textDelta content_delta {BYTES_KEY}
""")
# Signs of a stream, if one occurs twice: a text field, an event, or a string with a space at either end.
_SIGNS = Literals(
    [
        sign.replace('"', quote).encode()
        for sign in (
            "data:",
            '}\\n{"',
            '}{"',
            ':" ',
            ': " ',
            '," ',
            ', " ',
            ' "}',
            ' ",',
            *(f'"{key}":' for key in TEXT_KEYS),
        )
        for quote in (('"', '\\"') if '"' in sign else ('"',))
    ],
    lasting=True,
)
_LIST_OF_STRINGS = (b'["', b'"[\\"')
_EVENTS = ('"data:', '"event:', '"id:')
_LIST_OF_PIECES = re.compile(
    rf'"?\[(?:\\?"|[{{[]\\?"(?:{"|".join(sorted(TEXT_KEYS))})\\?"[:,])'.encode()
).match
_STRING = re.compile(r'"((?>[^"\\]++|\\.?)*+)(?:"( ?: ?)?|\Z)', re.DOTALL)  # a preview may cut the last one
_EVENT_FIELD = re.compile(r"(?:data|event|id|retry):").match
# Each piece may be wrapped in HTML, or in the repr of a dictionary.
_NEXT_EVENT = re.compile(
    r"(?:(?:</\w+>){1,4}|'\})?\r?\n\r?\n(?:(?:id|event|retry):.*\n)*data: ?+(?!\[DONE\])"
    r"(?:(?:<[A-Za-z]\w*+(?: [^<>\n]{0,200})?>){1,4}|\{'\w+': ')?"
)
_SOURCES = re.compile(rf'"(?:{"|".join(SOURCE_KEYS)})": ?"([^"]*+)"').findall
_NEXT_RECORD = re.compile(r"\}\s*\{").search
_IS_A_PAIR = re.compile(r'\["\w+", ?"').match
_JSON_EVENT = re.compile(r'^data: ?(?:\{"|".*"\r?$)', re.MULTILINE).search
_SPACE_AT_AN_END = re.compile(r" [^ ]|.*[^ ] \Z", re.DOTALL).match
_TOKEN_KEY = re.compile(rb'(?<=")token(?=\\*"[:,])')
_TOKEN_BYTES = re.compile(rb'"bytes":\[[\d,]*+\]')
_WORDS = re.compile("[A-Za-z]+").findall
_BETWEEN_BLANKS = re.compile("(?<= )[a-z]++(?= )").findall
_TINY_PIECE, _LONG_PIECE = 4, 200  # mean characters
_LONG_SLICE = 64
_LONGEST_CHUNK = 300  # characters on either side of its text
_NESTING = 2  # levels of JSON inside a string


class Streamed(IntEnum):
    """How sure it is that some pieces are one text."""

    NO = 0
    PERHAPS = 1
    SURELY = 2
    AS_TOKENS = 3  # surely, and under the key "token", which elsewhere marks a credential
    GROWING = 4  # each piece is all of the text so far


def join_stream(snapshot: bytes) -> tuple[bytes, Streamed]:
    """Return the snapshot with its streamed texts joined. It is slow, so ask `may_be_streamed` first."""
    joined, streamed = _join_strings(snapshot.decode(), _NESTING)
    return joined.encode(), streamed


def without_token_keys(json: bytes) -> bytes:
    """Rename each key "token" to a word of the same length that no detector knows."""
    return _TOKEN_KEY.sub(b"chunk", json)


def without_token_bytes(json: bytes) -> bytes:
    """Remove the lists of bytes with which log probabilities spell each token a second time."""
    return _TOKEN_BYTES.sub(b'"bytes":null', json) if b'"logprob"' in json else json


def without_half_words(matches: list[Match], apart: str, joined: str, streamed: Streamed) -> list[Match]:
    """Drop each name that is only part of a word of the joined text, as "Ben" is before the chunk "efits"."""
    names = {apart[match.start : match.end] for match in matches if match.kind == "name"}
    words = set(_WORDS(joined) if names else ())
    if not (parts := {name for name in names - words if _WORDS(name) == [name]}):
        return matches
    lengths = set(map(len, parts))
    starts = [(word[:length], word) for word in words for length in lengths if word[:length] in parts]
    halves = {part for part, _ in starts} - {part for part, word in starts if not _is_listed(word)}
    # A word that no dictionary has may be two cells of a table, so it counts only in a plain stream.
    is_events = apart.startswith(_EVENTS)
    is_sure = streamed >= Streamed.SURELY and (is_events or is_list_of_pieces(apart[:_LONG_PIECE].encode()))
    glued = " ".join(word for word in words if not (word.istitle() or word.islower()))  # two names
    spaced = " ".join(_BETWEEN_BLANKS(joined))  # words of prose, unlike a column of names that was joined
    in_prose = {part for part in parts if part.islower() and (is_events or part in spaced)}
    halves |= {part for part in (parts if is_sure else in_prose) if part not in glued}
    return [each for each in matches if each.kind != "name" or apart[each.start : each.end] not in halves]


def _is_listed(word: str) -> bool:
    return bool(look_up(word.lower()) & (WordClass.ENGLISH | WordClass.POLISH))


def is_list_of_pieces(json: bytes) -> bool:
    """Return whether this is a list of strings, or of objects or pairs that start with a text's key."""
    return bool(_LIST_OF_PIECES(json))


def may_be_streamed(json: bytes) -> bool:
    if json.find(b'"', 1, -1) < 0 and b"data:" not in json:  # one plain text
        return False
    if json.startswith(b'[["') and is_list_of_pieces(json):
        return True
    seen = set()
    for sign, _, _ in _SIGNS.find(json):
        if sign in seen:
            return True
        seen.add(sign)
    return json.startswith(_LIST_OF_STRINGS)


def _join_strings(json: str, nesting: int) -> tuple[str, Streamed]:
    """Join the strings that are under the same key, and then the streams that are inside a string."""
    edits: dict[tuple[int, int], str] = {}
    surest = Streamed.NO
    is_one_record = json.startswith("{") and not _NEXT_RECORD(json)
    for key, strings in _texts_in(json):
        pieces = [string[1] for string in strings]
        if not is_one_record and (unfinished := _unfinished(pieces)):
            streamed, pieces = Streamed.GROWING, ["" if piece in unfinished else piece for piece in pieces]
        elif streamed := _rate(pieces, key, _are_alike(strings, json)):
            pieces = ["".join(pieces)] + [""] * (len(pieces) - 1)
        for string, piece in zip(strings, pieces, strict=True):
            inner, inside = _join_inside(piece, nesting - 1) if nesting else (piece, Streamed.NO)
            if streamed or inside:
                edits[string.span(1)], surest = inner, max(surest, streamed, inside)
    parts: list[str] = []
    done = 0
    for (start, end), text in sorted(edits.items()):
        parts += json[done:start], text
        done = end
    return "".join([*parts, json[done:]]), surest


def _texts_in(json: str) -> Iterator[tuple[str, list[re.Match[str]]]]:
    """Yield each key with the strings under it, apart for each source if several take turns."""
    by_key: defaultdict[str, list[re.Match[str]]] = defaultdict(list)
    key, key_end = "", -1
    for string in _STRING.finditer(json):
        if string[2]:
            key, key_end = string[1], string.end()
        elif string[1] in TEXT_KEYS and (pair := _IS_A_PAIR(json, string.start() - 1)) and pair.start():
            key, key_end = string[1], pair.end() - 1
        elif string[1]:
            by_key[key if string.start() == key_end else ""].append(string)
    for key, strings in by_key.items():
        by_source = defaultdict(list)
        for string in strings if key in TEXT_KEYS else ():
            by_source[_source_of(string)].append(string)
        # A name that differs in most chunks is no source.
        texts = by_source.values() if 1 < len(by_source) <= len(strings) / 3 else [strings]
        yield from ((key, text) for text in texts)


def _source_of(string: re.Match[str]) -> tuple[str, ...]:
    json, (start, end) = string.string, string.span()
    before = json[max(start - _LONGEST_CHUNK, 0) : start].rpartition("{")[2]
    return tuple(_SOURCES(before + json[end : end + _LONGEST_CHUNK].partition("}")[0]))


def _unfinished(pieces: list[str]) -> set[str]:
    """Return the pieces that others go on from, if most are, as when each holds all of a text so far."""
    distinct = sorted(set(pieces), key=lambda piece: (without_cursor(piece), -len(piece)))
    starts = {piece for piece, following in pairwise(distinct) if following.startswith(without_cursor(piece))}
    return starts if len(starts) > 1 and 3 * len(starts) >= 2 * len(distinct) else set()


def _join_inside(escaped: str, nesting: int) -> tuple[str, Streamed]:
    string = f'"{escaped}"'.encode()
    if escaped and may_be_streamed(string):
        with suppress(msgspec.DecodeError):  # a string of a preview may end in half an escape
            text = msgspec.json.decode(string, type=str)
            if _EVENT_FIELD(text) and not _JSON_EVENT(text):
                pieces = _NEXT_EVENT.split(text)
                text, streamed = "".join(pieces), _rate(pieces, "data", alike=True)
            else:
                text, streamed = _join_strings(text, nesting)
            if streamed:
                return msgspec.json.encode(text).decode()[1:-1], streamed
    return escaped, Streamed.NO


def _are_alike(strings: list[re.Match[str]], json: str) -> bool:
    """Return whether the chunks around these strings are all the same."""
    gaps = {json[one.end() : other.start()] for one, other in pairwise(strings)}
    return len(gaps) == 1 and (len(strings) > 2 or gaps.pop().endswith(json[1 : strings[0].start()]))


def _rate(pieces: list[str], key: str, alike: bool) -> Streamed:
    """Judge whether the strings under one key are a stream. `alike` means that their chunks are the same.

    A model's tokens often start or end with one space, and the fields of records seldom do.
    """
    count = len(pieces)
    if count < 2:
        return Streamed.NO
    at_least = Streamed.PERHAPS if alike and _are_slices(pieces, key) else Streamed.NO
    if (mean := sum(map(len, pieces)) / count) > _LONG_PIECE and not _EVENT_FIELD(pieces[0]):
        return at_least
    spaced = sum(1 for piece in pieces if _SPACE_AT_AN_END(piece))
    if spaced and key == "token":
        return Streamed.AS_TOKENS
    if spaced > 1 and spaced >= count / 5 and (key in TEXT_KEYS or not key):
        return Streamed.SURELY
    is_text = key in TEXT_KEYS and (alike or mean <= 2 * _TINY_PIECE)
    if spaced >= count / 10 or is_text or (alike and mean <= _TINY_PIECE) or _EVENT_FIELD(pieces[0]):
        return Streamed.PERHAPS
    return at_least


def _are_slices(pieces: list[str], key: str) -> bool:
    """Return whether the strings look like reads of a file or a socket, which end anywhere in a word."""
    if key == BYTES_KEY:
        return True
    if len(pieces) < 3 or (key and key not in TEXT_KEYS):
        return False
    sizes = (len(JSON_ESCAPE.sub(".", piece)) for piece in pieces)
    size = next(sizes)
    # A list of ids or dates has short strings that are all of one size.
    return all(each == size for each in islice(sizes, len(pieces) - 2)) and (
        size >= _LONG_SLICE or next(sizes) < size
    )
