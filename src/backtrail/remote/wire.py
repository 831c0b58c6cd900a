"""Batches as they wait and travel: a line of JSON in a zstd frame, so that joining them is concatenation."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import zstandard
from msgspec.structs import replace

from backtrail.audit.entries import ChainEntry
from backtrail.store.interface import Batch, RunPart

BATCHES_PATH = "/v1/batches"
AUDIT_PATH = "/v1/audit"
HEADERS = {"Content-Type": "application/jsonl", "Content-Encoding": "zstd"}
PIECE_BYTES = 1_000_000  # unpacked; what a proxy lets through unless it is told otherwise


class UploadBatch(Batch):
    """Spans that come again replace themselves, but losses would add up, so a report of those has an id."""

    report: str | None = None


class UploadChunk(NamedTuple):
    frame: bytes
    size: int  # unpacked
    spans: int


def _pack(lines: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(lines)


def audit_frames(links: list[ChainEntry]) -> Iterator[bytes]:
    lines = msgspec.json.Encoder().encode_lines(links)
    if len(lines) > PIECE_BYTES and (middle := len(links) // 2):
        yield from audit_frames(links[:middle])
        yield from audit_frames(links[middle:])
    else:
        yield _pack(lines)


def pieces(batch: Batch) -> Iterator[UploadChunk]:
    """Each within `PIECE_BYTES`, unless one span or one sealed entry is larger."""
    line = msgspec.json.encode(batch) + b"\n"
    if len(line) > PIECE_BYTES and (halves := _halves(batch.runs)):
        del line
        yield from pieces(replace(batch, runs=halves[0]))
        yield from pieces(Batch(halves[1], key_ids=batch.key_ids))
    else:
        yield UploadChunk(_pack(line), len(line), sum(len(part.spans) for part in batch.runs))


def _halves(parts: list[RunPart]) -> tuple[list[RunPart], list[RunPart]] | None:
    if len(parts) != 1:
        return (parts[: len(parts) // 2], parts[len(parts) // 2 :]) if parts else None
    (part,) = parts
    middle = (len(part.spans) + len(part.sealed)) // 2
    if not middle:
        return None
    sealed_first = max(middle - len(part.spans), 0)
    first = replace(part, spans=part.spans[:middle], sealed=part.sealed[:sealed_first])
    return [first], [RunPart(part.id, part.spans[middle:], part.sealed[sealed_first:])]
