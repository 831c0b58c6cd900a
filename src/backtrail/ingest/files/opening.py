"""Opens a file to import, plain or gzipped, and tells JSON, CSV and OTLP's protobuf apart."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, cast

from backtrail.ingest.files.records import MAX_RECORD, OtlpBody, Record, Records, too_long
from backtrail.ingest.json_size import MAX_TEXT
from backtrail.ingest.span_data import Unreadable

_HEAD = 4096
_GZIP = b"\x1f\x8b"
# A request starts with field 1, perhaps after the Collector's length prefix, and soon has control bytes.
_PROTOBUF = re.compile(rb"(?P<length>[\x00-\x07]...)?\n.*[\x01-\x08\x0e-\x1a]", re.DOTALL)
_LANGFUSE_CSV = re.compile(
    rb'(?:\xef\xbb\xbf)?"?\w+"?(?P<delimiter>[,;\t])[\w",;\t]*\b(?:trace_id|traceId|project_id)\b'
)
_UNSUPPORTED = {
    b"PAR1": "it is a Parquet file. Export it as JSON Lines instead",
    b"PK\x03\x04": "it is a zip archive. Unpack it, or export it as JSON",
    b"SQLite format 3": "it is a SQLite database. Export it as JSON",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd. Unpack it first",
}


def records_of(file: io.BufferedReader) -> Iterator[Record]:
    stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file)
    try:
        yield from _records(stream, stream.peek(_HEAD)[:_HEAD])
    except UnicodeError:
        yield Record("the rest of the file", Unreadable("it is not UTF-8. Save the file in that encoding"))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        yield Record("the rest of the file", Unreadable("its gzip data is damaged or cut short"))
    except csv.Error as error:
        yield Record("the rest of the file", Unreadable(f"it is not valid CSV ({error})"))


def _records(stream: io.BufferedReader, head: bytes) -> Iterator[Record]:
    if why := next((why for start, why in _UNSUPPORTED.items() if head.startswith(start)), None):
        yield Record("the whole file", Unreadable(why))
    elif protobuf := _PROTOBUF.match(head):
        yield from _framed(stream) if protobuf["length"] else [_request(stream, MAX_RECORD + 1, 1)]
    elif header := _LANGFUSE_CSV.match(head):
        csv.field_size_limit(MAX_TEXT)
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")
        rows = csv.DictReader(text, restkey="rest", delimiter=header["delimiter"].decode())
        for number, row in enumerate(rows, 1):
            if any(str(cell or "").strip() for cell in row.values()):
                yield Record(f"row {number}", row)
    elif (encoding := json.detect_encoding(head)).startswith("utf-8"):
        yield from Records(stream)
    else:
        yield from Records(cast(IO[bytes], codecs.EncodedFile(stream, "utf-8", encoding)))


def _framed(stream: IO[bytes]) -> Iterator[Record]:
    number = 0
    while length := stream.read(4):
        number += 1
        record = _request(stream, min(int.from_bytes(length), MAX_RECORD + 1), number)
        yield record
        if isinstance(record.value, Unreadable):
            return


def _request(stream: IO[bytes], size: int, number: int) -> Record:
    body = stream.read(size)
    return Record(
        f"request {number}", too_long() if len(body) > MAX_RECORD else OtlpBody(body, is_json=False)
    )
