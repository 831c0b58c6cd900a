"""Defines how batches are queued and uploaded, and how the server acknowledges them.

A batch is a line of JSON in a zstd frame, so batches are joined by concatenation. A line's id is its hash.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import zstandard
from msgspec.structs import replace

from backtrail.audit.entries import ChainEntry
from backtrail.store.interface import Batch, RunPart

BATCHES_PATH = "/v1/batches"
AUDIT_PATH = "/v1/audit"
REFUSED_BY = "backtrail"  # marks the server's own refusal of an upload, as against a proxy's
HEADERS = {"Content-Type": "application/jsonl", "Content-Encoding": "zstd"}
RECORD_KEY_HEADER = "Backtrail-Record-Key"  # lets a server open known values under another hash key
CHUNK_BYTES = 1_000_000  # unpacked; what a proxy lets through unless it is told otherwise


class UploadBatch(Batch):
    """A batch on its way. Resent spans replace themselves, but losses would add up, so those have an id."""

    report: str | None = None


class UploadChunk(NamedTuple):
    frame: bytes
    size: int  # unpacked
    spans: int


class Acknowledgement(msgspec.Struct):
    """The server's reply to an upload: the ids of the lines that it has stored."""

    stored: list[str]


def line_ids(lines: bytes) -> list[str]:
    return [hashlib.sha256(line).hexdigest()[:32] for line in lines.splitlines()]


def ids_in(frames: bytes) -> list[str]:
    return line_ids(zstandard.ZstdDecompressor().stream_reader(frames, read_across_frames=True).read())


def _pack(lines: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(lines)


def audit_frames(links: list[ChainEntry]) -> Iterator[bytes]:
    lines = msgspec.json.Encoder().encode_lines(links)
    if len(lines) > CHUNK_BYTES and (middle := len(links) // 2):
        yield from audit_frames(links[:middle])
        yield from audit_frames(links[middle:])
    else:
        yield _pack(lines)


def split_batch(batch: Batch) -> Iterator[UploadChunk]:
    """Split a batch into chunks within `CHUNK_BYTES`, unless one span or sealed entry is larger."""
    line = msgspec.json.encode(batch) + b"\n"
    known, resealed = batch.known, batch.resealed
    if len(line) > CHUNK_BYTES and len(known) + len(resealed) > (0 if batch.runs else 1):
        del line
        middle = len(known) // 2
        parts = [Batch(known=some) for some in (known[:middle], known[middle:]) if some]
        parts += [Batch(resealed=[entry]) for entry in resealed]
        for part in (*parts, replace(batch, known=[], resealed=[])):
            yield from split_batch(part)
    elif len(line) > CHUNK_BYTES and (halves := _halves(batch.runs)):
        del line
        yield from split_batch(replace(batch, runs=halves[0]))
        yield from split_batch(Batch(halves[1], key_ids=batch.key_ids))
    else:
        yield UploadChunk(_pack(line), len(line), sum(len(part.spans) for part in batch.runs))


def unpack_batch(frame: bytes) -> Batch:
    return msgspec.json.decode(zstandard.decompress(frame), type=UploadBatch)


def edited_chunk(frame: bytes, edit: Callable[[Batch], Batch]) -> UploadChunk | None:
    """Return a chunk with its batch edited, or None if nothing changes."""
    batch = unpack_batch(frame)
    if (edited := edit(batch)) == batch:
        return None
    line = msgspec.json.encode(edited) + b"\n"
    return UploadChunk(_pack(line), len(line), sum(len(part.spans) for part in edited.runs))


def _halves(parts: list[RunPart]) -> tuple[list[RunPart], list[RunPart]] | None:
    if len(parts) != 1:
        return (parts[: len(parts) // 2], parts[len(parts) // 2 :]) if parts else None
    (part,) = parts
    middle = (len(part.spans) + len(part.sealed)) // 2
    if not middle:
        return None
    sealed_first = max(middle - len(part.spans), 0)
    first = replace(part, spans=part.spans[:middle], sealed=part.sealed[:sealed_first])
    return [first], [replace(part, spans=part.spans[middle:], sealed=part.sealed[sealed_first:], mentions=[])]
