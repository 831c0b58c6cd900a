"""Runs two-sample tests on sums. Each gives a z score, positive if the second sample is higher."""

import math
from typing import NamedTuple


class Sample(NamedTuple):
    size: int = 0
    total: int = 0
    squares: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.size

    def plus(self, other: "Sample", times: int = 1) -> "Sample":
        return Sample(
            self.size + times * other.size,
            self.total + times * other.total,
            self.squares + times * other.squares,
        )


def g_test(first: Sample, second: Sample) -> float:
    """Compare two shares by likelihood ratio, with Williams's correction for small counts."""
    size, events = first.size + second.size, first.total + second.total
    if events in (0, size):
        return 0.0
    g = 2 * (_fit(first.total, first.size) + _fit(second.total, second.size) - _fit(events, size))
    uneven = (size / first.size + size / second.size - 1) * (size / events + size / (size - events) - 1)
    return math.copysign(math.sqrt(max(g, 0) / (1 + uneven / (6 * size))), second.mean - first.mean)


def _fit(events: int, size: int) -> float:
    return sum(count * math.log(count / size) for count in (events, size - events) if count)


def t_test(first: Sample, second: Sample) -> float:
    """Compare two means by Student's test, and return the z score of the same tail (Wallace, 1959)."""
    freedom = first.size + second.size - 2
    scatter = sum(sample.squares - sample.total * sample.mean for sample in (first, second))
    variance = max(scatter / freedom, 1 / 12)  # no less than rounding to whole numbers adds
    t = (second.mean - first.mean) / math.sqrt(variance * (1 / first.size + 1 / second.size))
    z = (8 * freedom + 1) / (8 * freedom + 3) * math.sqrt(freedom * math.log1p(t * t / freedom))
    return math.copysign(z, t)


def p_value(z: float) -> float:
    """Return the one-sided p-value of a z score."""
    return math.erfc(abs(z) / math.sqrt(2)) / 2
