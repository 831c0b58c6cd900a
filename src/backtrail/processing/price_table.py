"""A model's tariff from the genai-prices table, which takes half a second to import."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from genai_prices import types
from genai_prices.data_snapshot import get_snapshot

from backtrail.processing.model_price import ModelPrice, PricePeriod, undated
from backtrail.settings import Price

_RATES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_BEDROCK = re.compile(r"([a-z]+\.){1,2}[a-z]")


def look_up(model: str) -> ModelPrice:
    name = model.lower().removeprefix("models/")
    provider = "litellm" if "/" in name else "aws" if _BEDROCK.match(name) else None
    with suppress(LookupError):
        _, info = get_snapshot().find_provider_model(name, None, provider, None)
        # The table also matches names that merely start like a known one, such as a fine-tune's.
        if undated(name).endswith(tuple(undated(known) for known in (info.id, *_names(info.match)))):
            return ModelPrice(list(_periods(info)), info.context_window)
    return ModelPrice([], None)


def _names(clause: Any) -> Iterator[str]:
    for field, content in vars(clause).items():
        if isinstance(content, list):
            yield from (name for inner in content for name in _names(inner))
        elif field != "regex":
            yield content.lower()


def _periods(info: types.ModelInfo) -> Iterator[PricePeriod]:
    conditional = (
        info.prices if isinstance(info.prices, list) else [types.ConditionalPrice(prices=info.prices)]
    )
    for entry in conditional:
        period = PricePeriod(_tiers(entry.prices))
        if isinstance(entry.constraint, types.StartDateConstraint):
            period.since = entry.constraint.start_date
        elif entry.constraint:
            period.hours = (entry.constraint.start_time, entry.constraint.end_time)
        yield period


def _tiers(prices: types.ModelPrice) -> list[tuple[int, Price]]:
    rates = [vars(prices).get(name) for name in _RATES]
    starts = {tier.start for rate in rates if isinstance(rate, types.TieredPrices) for tier in rate.tiers}
    tiers = []
    for start in sorted({0, *starts}):
        fresh, output, cached, cache_write = (_rate_from(start, rate) for rate in rates)
        if fresh is not None:
            tiers.append(
                (start, Price(input=fresh, output=output or 0, cached=cached, cache_write=cache_write))
            )
    return tiers


def _rate_from(start: int, rate: Any) -> float | None:
    if isinstance(rate, types.TieredPrices):
        return float([rate.base, *(tier.price for tier in rate.tiers if tier.start <= start)][-1])
    return None if rate is None else float(rate)
