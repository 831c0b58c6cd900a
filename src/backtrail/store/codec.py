"""Encodes records as bytes, for every store."""

import threading
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import TypedDict, cast

import zstandard
from msgspec import msgpack

from backtrail.trace.records import Feedback, Span, Summary
from backtrail.trace.run_metrics import Cohort

pack = msgpack.Encoder().encode
unpack_summary = msgpack.Decoder(Summary).decode
unpack_counters = msgpack.Decoder(dict[str, int]).decode
unpack_cohort = msgpack.Decoder(Cohort).decode
unpack_feedback = msgpack.Decoder(Feedback).decode
_unpack_spans = msgpack.Decoder(list[Span]).decode
_MOST_PICKED = 100  # each stored key is compared with each wanted one, so for more it is quicker to read all


@lru_cache(maxsize=64)
def counters_decoder(keys: frozenset[str] | None) -> Callable[[bytes], dict[str, int]]:
    """Return a decoder that may skip all counters but these. A busy day has a thousand, mostly timings."""
    if keys is None or len(keys) > _MOST_PICKED:
        return unpack_counters
    picked = TypedDict("picked", dict.fromkeys(keys, int), total=False)  # type: ignore[misc]
    return cast(Callable[[bytes], dict[str, int]], msgpack.Decoder(picked).decode)


class _Zstandard(threading.local):
    """Holds each thread's zstd contexts, which are slow to create and unsafe to share."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_zstandard = _Zstandard()


def compress(data: bytes) -> bytes:
    return _zstandard.compress(data)


def decompress(data: bytes) -> bytes:
    return _zstandard.decompress(data)


def pack_spans(spans: list[Span]) -> bytes:
    return compress(pack(spans))


def unpack_chunk(chunk: bytes) -> list[Span]:
    return _unpack_spans(decompress(chunk))


def unpack_spans(chunks: Iterable[bytes]) -> list[Span]:
    return latest(span for chunk in chunks for span in unpack_chunk(chunk))


def latest(spans: Iterable[Span]) -> list[Span]:
    """Return each span once, as last sent, except that an open one never replaces an ended one."""
    by_id: dict[str, Span] = {}
    for span in spans:
        if span.status != "open" or span.id not in by_id or by_id[span.id].status == "open":
            by_id[span.id] = span
    return list(by_id.values())
