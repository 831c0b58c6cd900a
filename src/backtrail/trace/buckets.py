"""Defines logarithmic buckets, which add up over runs and keep percentiles within 1%."""

import math
from functools import lru_cache

_GROWTH = 1.018  # a bucket's middle is within 0.9% of both its ends, which leaves room for rounding
_PER_LOG = 1 / math.log(_GROWTH)
_BAND = 16  # buckets in a band, the coarser unit of charts and tests
_SMALLEST, _LARGEST = 1e-9, 1e15
_ZERO = -_BAND * 100  # below the bucket of the smallest value


def bucket_of(value: float) -> int:
    return math.floor(math.log(min(value, _LARGEST)) * _PER_LOG) if value >= _SMALLEST else _ZERO


@lru_cache(maxsize=8192)
def middle_of(bucket: float) -> float:
    return 0.0 if bucket == _ZERO else float(f"{_GROWTH ** (bucket + 0.5):.4g}")


def band_of(value: float) -> int:
    return bucket_of(value) // _BAND


def ends_of(band: int) -> tuple[float, float]:
    if band * _BAND == _ZERO:
        return 0.0, 0.0
    return _GROWTH ** (band * _BAND), _GROWTH ** ((band + 1) * _BAND)
