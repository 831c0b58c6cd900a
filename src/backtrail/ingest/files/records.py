"""The records of a JSON file, one at a time: an array's items, the lines of JSON Lines, or one object.

The standard library's parser is used because it takes all that Python programs write: NaN, half of a
surrogate pair, and ids that are 128-bit integers.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from backtrail.ingest.span_data import Unreadable
from backtrail.llm.messages import is_history
from backtrail.trace.values import decode, snapshot

MAX_RECORD_CHARS = 128 * 2**20
_CHUNK = 2**20
_LOOKAHEAD = 256
_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte order mark at each joint
_SEPARATORS = re.compile(r"[\s,]*")
_OTLP_OPENING = re.compile(r'\{\s*"(resourceSpans)"\s*:\s*\[')
_parse = json.JSONDecoder().raw_decode


class Record(NamedTuple):
    where: str
    value: Any  # or the `Unreadable` that says why there is none


class Records:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._text = ""
        self._at = 0
        self._line = 1
        self._indent: str | None = None  # of the record at `_at`, if it starts a line

    def __iter__(self) -> Iterator[Record]:
        while opening := self._skip(_SPACE):
            if wrapper := _OTLP_OPENING.match(self._text, self._at):
                self._move(wrapper.end())
                yield from self._items(wrapper[1])
            elif opening == "[" and not self._is_one_conversation():
                self._move(self._at + 1)
                yield from self._items(None)
            else:
                yield self._record(f"line {self._line}")

    def _items(self, wrapper: str | None) -> Iterator[Record]:
        number = 0
        while (opening := self._skip(_SEPARATORS)) not in ("]", ""):
            number += 1
            on_its_own_line = self._indent is not None
            record = self._record(f"line {self._line}, item {number}")
            broken = isinstance(record.value, Unreadable)
            yield Record(record.where, {wrapper: [record.value]}) if wrapper and not broken else record
            if broken and not (on_its_own_line and self._at < len(self._text)):
                return  # the rest of the array went with it
        if not opening:
            yield Record(f"line {self._line}", Unreadable("the file ends before its array does"))
            return
        self._move(self._at + 1)
        if wrapper and self._skip(_SPACE) == "}":
            self._move(self._at + 1)

    def _is_one_conversation(self) -> bool:
        """Whether the array that opens here is a list of messages, as opposed to a list of records."""
        try:
            return is_history([self._value(1)[0]])
        except Unreadable:
            return not self._text[self._at + 1 : self._at + _LOOKAHEAD].lstrip(" ").startswith("\n")

    def _record(self, where: str) -> Record:
        try:
            value, end = self._value(0)
        except Unreadable as error:
            self._pass_broken_record()
            return Record(where, error)
        self._move(end)
        strict, mended = snapshot(value)
        return Record(where, decode(strict) if mended else value)

    def _value(self, offset: int) -> tuple[Any, int]:
        while True:
            try:
                return _parse(self._text, _end_of(_SPACE, self._text, self._at + offset))
            except json.JSONDecodeError as error:
                if len(self._text) - self._at > MAX_RECORD_CHARS:
                    raise Unreadable(f"it is longer than {MAX_RECORD_CHARS >> 20} MB") from None
                # No JSON token spans lines, so only an error on the last line read may go with more text.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    line = self._line + self._text.count("\n", self._at, error.pos)
                    raise Unreadable(
                        f"it is not JSON ({error.msg.removesuffix(' at')}, line {line})"
                    ) from None
            except RecursionError:
                raise Unreadable("it is nested too deep") from None
            except ValueError:
                raise Unreadable("it holds a number with too many digits") from None

    def _pass_broken_record(self) -> None:
        """Goes on at the next line that opens a record at the same depth."""
        following = re.compile(rf"\n{self._indent or ''}[{{\[]")
        while not (found := following.search(self._text, self._at)):
            self._move(max(self._at, len(self._text) - _LOOKAHEAD))
            if not self._read_more():
                self._move(len(self._text))
                return
        self._move(found.start())

    def _skip(self, pattern: re.Pattern[str]) -> str:
        """The next character after the pattern, or none at the end of the file."""
        while True:
            start, end = self._at, _end_of(pattern, self._text, self._at)
            if len(self._text) - end > _LOOKAHEAD or end - start > _CHUNK or not self._read_more():
                _, new_line, indent = self._text[start:end].rpartition("\n")
                self._indent = indent if new_line and not indent.strip(" \t") else None
                self._move(end)
                if end - start <= _CHUNK:
                    return self._text[end : end + 1]

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the repeated parsing of a long record linear.
        unread = len(self._text) - self._at
        more = self._stream.read(max(_CHUNK, min(unread, MAX_RECORD_CHARS - unread + 1)))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
