"""Holds a model's rates, which price an ordinary call with a few multiplications."""

import re
from datetime import date

from msgspec import Struct

from backtrail.settings import Price
from backtrail.trace.records import SpanFields

_RELEASE = re.compile(r"(?:[-@](?:\d{4}-\d\d-\d\d|\d{8}|\d{3,4}|\d\d-\d\d|latest|preview|v\d+:\d+)|[-@:])+$")


class Rates(Struct, kw_only=True):
    """USD for each unit of usage. A unit that is part of another has the difference between their prices."""

    per_unit: dict[str, float] = {}  # empty where the price depends on the time of day
    per_call: float = 0.0
    # Other rates apply to a longer input, and on other days.
    max_input: int | None = None
    since: date = date.min
    until: date = date.max
    context_window: int | None = None

    def cover(self, units: dict[str, int], day: date) -> bool:
        fits = self.max_input is None or units["input_tokens"] <= self.max_input
        return fits and self.since <= day < self.until and units.keys() <= self.per_unit.keys()

    def cost(self, units: dict[str, int]) -> float:
        costs = [number * self.per_unit.get(unit, 0.0) for unit, number in units.items()]
        return round(self.per_call + sum(costs), 12)


def rates_of(price: Price) -> Rates:
    """Return the rates for a price from the settings."""
    per_million = {
        "input_tokens": price.input,
        "output_tokens": price.output,
        "cache_read_tokens": 0 if price.cached is None else price.cached - price.input,
        "cache_write_tokens": 0 if price.cache_write is None else price.cache_write - price.input,
    }
    per_unit = {unit: rate / 1e6 for unit, rate in per_million.items()}
    return Rates(per_unit=per_unit, context_window=price.context_window)


def units_of(call: SpanFields) -> dict[str, int]:
    """Return a call's four token counts under the names of genai-prices."""
    read, written = call.tokens_cached or 0, call.tokens_cache_write or 0
    return {
        "input_tokens": max(call.tokens_in or 0, read + written),
        "output_tokens": call.tokens_out or 0,
        "cache_read_tokens": read,
        "cache_write_tokens": written,
    }


def undated(model: str) -> str:
    """Return a model's name without its release date: `gpt-4o-mini` for `gpt-4o-mini-2024-07-18`."""
    return _RELEASE.sub("", model) or model
