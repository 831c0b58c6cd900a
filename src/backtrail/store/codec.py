"""Encodes records as bytes, for every store."""

import threading
from collections.abc import Callable, Iterable
from functools import lru_cache

import zstandard
from msgspec import defstruct, msgpack, structs

from backtrail.trace.records import Feedback, Span, Summary
from backtrail.trace.run_metrics import Cohort

pack = msgpack.Encoder().encode
unpack_summary = msgpack.Decoder(Summary).decode
unpack_counters = msgpack.Decoder(dict[str, int]).decode
unpack_cohort = msgpack.Decoder(Cohort).decode
unpack_feedback = msgpack.Decoder(Feedback).decode
_unpack_spans = msgpack.Decoder(list[Span]).decode


@lru_cache(maxsize=64)
def counters_decoder(keys: frozenset[str] | None) -> Callable[[bytes], dict[str, int]]:
    """Return a decoder of only these counters. A busy day has a thousand, most of them timings."""
    if keys is None:
        return unpack_counters
    if all(map(str.isidentifier, keys)):  # then the others can be skipped unread
        decode = msgpack.Decoder(defstruct("Picked", [(key, int, 0) for key in keys])).decode
        return lambda packed: structs.asdict(decode(packed))

    def pick(packed: bytes) -> dict[str, int]:
        counters = unpack_counters(packed)
        return {key: counters[key] for key in counters.keys() & keys}

    return pick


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
