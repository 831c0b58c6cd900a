"""Opens a file to import, plain or gzipped, and tells JSON from OTLP's protobuf."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, cast

from backtrail.ingest.files.records import MAX_RECORD_CHARS, Record, Records
from backtrail.ingest.span_data import Unreadable

_HEAD = 4096
_GZIP = b"\x1f\x8b"
# A request opens with field 1, perhaps after the Collector's length, and soon has bytes that text lacks.
_PROTOBUF = re.compile(rb"(?P<length>[\x00-\x07]...)?\n.*[\x01-\x08\x0e-\x1a]", re.DOTALL)


def records_of(file: io.BufferedReader) -> Iterator[Record]:
    """A record that is bytes is an OTLP protobuf request."""
    stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file)
    try:
        head = stream.peek(_HEAD)[:_HEAD]
        if protobuf := _PROTOBUF.match(head):
            yield from _framed(stream) if protobuf["length"] else [_request(stream, MAX_RECORD_CHARS + 1, 1)]
        else:
            yield from Records(io.TextIOWrapper(stream, encoding=json.detect_encoding(head)))
    except UnicodeError:
        yield Record("the rest of the file", Unreadable("it is not UTF-8: save the file in that encoding"))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        yield Record("the rest of the file", Unreadable("its gzip data is damaged or cut short"))


def _framed(stream: IO[bytes]) -> Iterator[Record]:
    number = 0
    while length := stream.read(4):
        number += 1
        record = _request(stream, min(int.from_bytes(length), MAX_RECORD_CHARS + 1), number)
        yield record
        if isinstance(record.value, Unreadable):
            return


def _request(stream: IO[bytes], size: int, number: int) -> Record:
    body = stream.read(size)
    too_long = Unreadable(f"it is longer than {MAX_RECORD_CHARS >> 20} MB")
    return Record(f"request {number}", too_long if len(body) > MAX_RECORD_CHARS else body)
