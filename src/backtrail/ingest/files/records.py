"""Splits a JSON file into records: the items of an array, the lines of JSON Lines, or one object.

A record's end is found by its brackets, so that its size is known before it is decoded.
"""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import msgspec

from backtrail.ingest.json_size import STRING, size_problem
from backtrail.ingest.span_data import Unreadable
from backtrail.llm.messages import is_history
from backtrail.trace.values import decode, snapshot

MAX_RECORD = 128 * 2**20  # bytes
NOT_JSON = "it is not a JSON object or array"
_MAX_DEPTH = 500
_CHUNK = 2**20
_LOOKAHEAD = 256

_SPACE = re.compile(rb"(?>\s++|\xef\xbb\xbf)*+")  # concatenated files have a byte order mark at each start
_SEPARATORS = re.compile(rb"[\s,]*+")
_OTLP = re.compile(rb'\{\s*"resource(?:Spans|Logs)"\s*:\s*\[')
# In a line that was cut short, the next line's record would pass for a nested value. Two values in a row
# give that away.
_MISSING_COMMA = re.compile(rb"\s*+[{\[]")
_FLAT = rb'[^"\[\]{}]++|' + STRING


def _nested(depth: int) -> bytes:
    """Return a pattern for JSON text whose brackets are balanced and nest this deep at most."""
    inner = rb"|[{\[]%b[}\]](?!%b|\s*+\Z)" % (_nested(depth - 1), _MISSING_COMMA.pattern) if depth else b""
    return rb"(?>%b%b)*+" % (_FLAT, inner)


_FIELDS = re.compile(_nested(0))
_NESTED_VALUES = re.compile(_nested(6))


class Record(NamedTuple):
    where: str
    value: Any  # or the `Unreadable` error that says why there is none


class OtlpBody(NamedTuple):
    """An OTLP request, which stays encoded because its reader decodes it span by span."""

    data: bytes
    is_json: bool


class LargeObject(NamedTuple):
    """An object that is too large to decode at once, as the items of its longest list and the rest."""

    rest: dict[str, Any]
    key: str
    items: Iterator[Record]
    problem: str


def too_long() -> Unreadable:
    return Unreadable(f"it is longer than {MAX_RECORD >> 20} MB. Split it into smaller records")


class Records:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._buffer = bytearray()  # starts at the next record
        self._line = 1
        self._indent: bytes | None = None  # of the next record, if it starts a line
        self._lost_place = False  # whether the end of the last record could not be found

    def __iter__(self) -> Iterator[Record]:
        while opening := self._skip(_SPACE):
            if request := _OTLP.match(self._buffer):  # an export is one request, of any size
                head = self._take(request.end())
                yield from self._items(head, b"]}")
                if self._skip(_SPACE) == b"}":
                    self._take(1)
            elif opening == b"[" and not self._is_one_conversation():
                self._take(1)
                yield from self._items()
            else:
                yield self._record(f"line {self._line}")

    def _items(self, head: bytes = b"", tail: bytes = b"") -> Iterator[Record]:
        """Yield the items of the array that is open, each between `head` and `tail`."""
        number = 0
        while (opening := self._skip(_SEPARATORS)) not in (b"]", b""):
            number += 1
            on_its_own_line = self._indent is not None
            yield self._record(f"line {self._line}, item {number}", head, tail)
            if self._lost_place and not (on_its_own_line and self._buffer):
                return  # the rest of the array was skipped with it
        if opening:
            self._take(1)
        else:
            yield Record(f"line {self._line}", Unreadable("the file ends before its array does"))

    def _is_one_conversation(self) -> bool:
        """Return whether the array that opens here is a list of messages, rather than of records."""
        start = _end_of(_SPACE, self._buffer, 1)
        try:
            first = bytes(self._buffer[start : self._scan(start, MAX_RECORD // 3)[0]])
            return not size_problem(first) and is_history([_decoded(first, self._line)])
        except Unreadable:
            # A damaged line is skipped as a whole, and a damaged array of many lines item by item.
            return not self._buffer[1:_LOOKAHEAD].lstrip(b" \r").startswith((b"\n", b"]"))

    def _record(self, where: str, head: bytes = b"", tail: bytes = b"") -> Record:
        """Return the next record, and move past it even if it cannot be read."""
        line, self._lost_place = self._line, False
        try:
            end, longest_list = self._scan(0, MAX_RECORD)
        except Unreadable as error:
            self._skip_broken_record()
            return Record(where, error)
        return Record(where, _value(head + self._take(end) + tail, longest_list, line))

    def _scan(self, start: int, limit: int) -> tuple[int, slice]:
        """Return where the object or array at `start` ends, and the place of its longest list."""
        buffer, position, depth = self._buffer, start, 0
        longest, list_start = slice(0, 0), 0
        if bytes(buffer[start : start + 1]) not in (b"{", b"["):
            raise Unreadable(NOT_JSON)
        while position - start <= limit:
            mark = bytes(buffer[position : position + 1])
            if mark in (b"{", b"["):
                position, depth = position + 1, depth + 1
                list_start = position if depth == 2 else list_start
                if depth > _MAX_DEPTH:
                    raise Unreadable("it is nested too deeply")
            elif mark in (b"}", b"]"):
                if depth == 1:
                    return position + 1, longest
                if depth == 2 and mark == b"]" and position - list_start > longest.stop - longest.start:
                    longest = slice(list_start, position)
                position, depth = position + 1, depth - 1
                if _MISSING_COMMA.match(buffer, position):
                    raise Unreadable("it is cut short, or a comma is missing in it")
            else:
                self._read_on(position, start + limit)
            position = _end_of(_FIELDS if depth == 1 else _NESTED_VALUES, buffer, position)
        raise too_long()

    def _read_on(self, position: int, limit: int) -> None:
        """Read more of a record whose scan stopped at the buffer's end, or at a string without an end."""
        if self._buffer.find(b"\n", position) < 0:  # a string cannot span lines
            if len(self._buffer) > limit:
                raise too_long()
            if self._read_more():
                return
        raise Unreadable("it is cut short, or a quotation mark is missing in it")

    def _skip_broken_record(self) -> None:
        """Move to the next line that opens a record with the same indentation."""
        self._lost_place = True
        following = re.compile(rb"\n%b[{\[]" % (self._indent or b""))
        while not (found := following.search(self._buffer)):
            self._drop(max(0, len(self._buffer) - _LOOKAHEAD))
            if not self._read_more():
                self._drop(len(self._buffer))
                return
        self._drop(found.start())

    def _skip(self, pattern: re.Pattern[bytes]) -> bytes:
        """Move past the pattern, and return the next byte, or nothing at the end of the file."""
        while True:
            end = _end_of(pattern, self._buffer, 0)
            if len(self._buffer) - end > _LOOKAHEAD or end > _CHUNK or not self._read_more():
                _, new_line, indent = self._take(end).rpartition(b"\n")
                self._indent = indent if new_line and not indent.strip(b" \t") else None
                if end <= _CHUNK:
                    return bytes(self._buffer[:1])

    def _take(self, length: int) -> bytes:
        with memoryview(self._buffer) as view:
            taken = bytes(view[:length])
        self._drop(length)
        return taken

    def _drop(self, length: int) -> None:
        self._line += self._buffer.count(b"\n", 0, length)
        del self._buffer[:length]

    def _read_more(self) -> bool:
        # Growing by a share of the buffer keeps the repeated scanning of a long string linear.
        more = self._stream.read(max(_CHUNK, len(self._buffer) // 4))
        self._buffer += more
        return bool(more)


def _value(text: bytes, longest_list: slice, line: int) -> Any:
    """Return what a record holds, or the `Unreadable` error that says why it cannot be read."""
    if _OTLP.match(text):
        return OtlpBody(text, is_json=True)
    try:
        if problem := size_problem(text):
            return _large_object(text, longest_list, line, problem)
        return _decoded(text, line)
    except Unreadable as error:
        return Unreadable(str(error))  # the traceback would keep the text in memory


def _large_object(text: bytes, items: slice, line: int, problem: str) -> LargeObject:
    marker = "\0items"
    around = b"%b%b%b" % (text[: items.start], json.dumps(marker).encode(), text[items.stop :])
    if not (items.stop and text.startswith(b"{")) or len(around) > len(text) // 2 or size_problem(around):
        raise Unreadable(problem)
    rest = _decoded(around, line)
    key = next((key for key, value in rest.items() if value == [marker]), None)
    if key is None:
        raise Unreadable(problem)
    del rest[key]
    stream = io.BytesIO(text)
    stream.seek(items.start)
    records = Records(stream)
    records._line = line + text.count(b"\n", 0, items.start)
    return LargeObject(rest, key, records._items(), problem)


def _decoded(text: bytes, line: int) -> Any:
    try:
        try:
            return decode(text)
        except msgspec.DecodeError:
            # Python and JavaScript also write NaN and half of a surrogate pair, which strict JSON lacks.
            return decode(snapshot(json.loads(text.decode()))[0])
    except json.JSONDecodeError as error:
        raise Unreadable(
            f"it is not valid JSON ({error.msg.removesuffix(' at')}, line {line + error.lineno - 1})"
        ) from None
    except UnicodeError:
        raise Unreadable("it is not UTF-8. Save the file in that encoding") from None
    except RecursionError:
        raise Unreadable("it is nested too deeply") from None
    except ValueError:
        raise Unreadable("it has a number with too many digits") from None


def _end_of(pattern: re.Pattern[bytes], text: bytearray, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
