"""What one model's tokens cost."""

import re
from datetime import date, datetime, time

from msgspec import Struct

from backtrail.settings import Price
from backtrail.trace.records import SpanFields
from backtrail.trace.times import now

_RELEASE = re.compile(r"(?:[-@](?:\d{4}-\d\d-\d\d|\d{8}|\d{3,4}|\d\d-\d\d|latest|preview|v\d+:\d+)|[-@:])+$")


def undated(model: str) -> str:
    """`gpt-4o-mini` for `gpt-4o-mini-2024-07-18`."""
    return _RELEASE.sub("", model) or model


class PricePeriod(Struct):
    tiers: list[tuple[int, Price]]  # each holds for a whole call of more input tokens than its number
    since: date | None = None
    hours: tuple[time, time] | None = None

    def covers(self, at: datetime) -> bool:
        if self.hours:
            (start, end), clock = self.hours, at.timetz()
            return start <= clock < end if start < end else not end <= clock < start
        return self.since is None or at.date() >= self.since


class ModelPrice(Struct):
    periods: list[PricePeriod]  # the last that covers a call holds
    context_window: int | None

    def cost(self, call: SpanFields) -> float | None:
        if not self.periods or call.tokens_in is None or call.tokens_out is None:
            return None
        period = self.periods[0]
        for later in self.periods[1:]:
            if later.covers(call.started_at or now()):
                period = later
        price = None
        for start, tier in period.tiers:
            if not start or call.tokens_in > start:
                price = tier
        if price is None:
            return None
        cached, written = call.tokens_cached or 0, call.tokens_cache_write or 0
        per_million = (
            max(call.tokens_in - cached - written, 0) * price.input
            + cached * (price.input if price.cached is None else price.cached)
            + written * (price.input if price.cache_write is None else price.cache_write)
            + call.tokens_out * price.output
        )
        return round(per_million / 1e6, 12)
