"""Asks the genai-prices library for a model, a call's usage and its price."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from genai_prices import Usage, types
from genai_prices.data_snapshot import find_provider_by_id, get_snapshot

from backtrail.processing.rates import Rates, undated, units_of
from backtrail.trace.raw import UNLISTED_PROVIDER, Billing, RawSpan
from backtrail.trace.times import now

_TABLE = get_snapshot()
_BEDROCK_MODEL = re.compile(r"(?:[a-z-]+\.){1,2}[a-z]|arn:aws")
# Names that OpenTelemetry and frameworks give to providers, and that the library does not know.
_ALIASES = {
    **dict.fromkeys(("az", "azure_openai", "azure-openai", "azure_ai"), "azure"),
    **dict.fromkeys(("x_ai", "grok"), "x-ai"),
    "gcp": "google",
    "togetherai": "together",
    "fireworks_ai": "fireworks",
    **dict.fromkeys(("anthropic-bedrock", "anthropic_bedrock"), "aws"),
}
_SELF_HOSTED = {"ollama", "ollama_chat", "vllm", "hosted_vllm", "llamacpp", "lmstudio", UNLISTED_PROVIDER}
# Their clients and frameworks are also used to call other providers' models.
_CLIENT_MAKERS = {"openai", "anthropic", "google"}
# A key that tells an API's usage object, the API's maker, and what the library calls that API.
_APIS = (
    ("prompt_tokens", "openai", ("chat", "default")),
    ("input_tokens_details", "openai", ("responses",)),
    ("input_tokens", "anthropic", ("anthropic", "default")),
    ("promptTokenCount", "google", ("default",)),
    ("inputTokens", "aws", ("default",)),
)
# The units that `Rates` cover, each with the unit that it is a part of.
_PART_OF = {
    **dict.fromkeys(("input_tokens", "output_tokens", "web_searches")),
    **dict.fromkeys(("cache_read_tokens", "cache_write_tokens"), "input_tokens"),
    **dict.fromkeys(("cache_write_5m_tokens", "cache_write_1h_tokens"), "cache_write_tokens"),
    "output_reasoning_tokens": "output_tokens",
}


def price_call(call: RawSpan, model: str, at: datetime) -> None:
    """Set the call's cost, unless the library has no rates for it. Its token counts may grow too."""
    if not (found := _find_model(model, call.provider, call.provider_url)):
        return
    provider, info = found
    billing = call.billing or Billing()
    units = billing.units | units_of(call)
    if billing.usage:
        for unit, number in _extract(
            billing.usage, _stated_provider(call.provider, call.provider_url)
        ).items():
            units[unit] = max(number, units.get(unit, 0))
        call.tokens_in, call.tokens_out = units["input_tokens"], units["output_tokens"]
    options = billing.options
    if options.get("service_tier") == "batch":
        options = {"processing": "batch"}
    if options and not _has_rates_for(options, provider, info, at):
        return
    with suppress(ValueError):  # the counts contradict each other, or leave the price open
        price = info.calc_price(Usage(**units), provider, genai_request_timestamp=at, price_context=options)
        call.cost = round(float(price.total_price), 12)


def current_rates(model: str, provider_name: str | None, url: str | None) -> Rates | None:
    """Return today's rates for a listed model, found by asking the library for the price of one unit."""
    if not (found := _find_model(model, provider_name, url)):
        return None
    info, at = found[1], now()
    rates = Rates(context_window=info.context_window)
    constraints = [entry.constraint for entry in info.prices] if isinstance(info.prices, list) else []
    if any(isinstance(constraint, types.TimeOfDateConstraint) for constraint in constraints):
        return rates
    changes = [each.start_date for each in constraints if isinstance(each, types.StartDateConstraint)]
    rates.since = max((day for day in changes if day <= at.date()), default=date.min)
    rates.until = min((day for day in changes if day > at.date()), default=date.max)
    prices = info.get_prices(at)
    tiered = [price for price in vars(prices).values() if isinstance(price, types.TieredPrices)]
    rates.max_input = min((tier.start for price in tiered for tier in price.tiers), default=None)

    def price_of_one(unit: str | None) -> Decimal:
        units = {}
        while unit:
            units[unit], unit = 1, _PART_OF[unit]
        return prices.calc_price(Usage(**units))["total_price"]

    rates.per_call = float(price_of_one(None))
    rates.per_unit = {
        unit: float(price_of_one(unit) - price_of_one(whole)) for unit, whole in _PART_OF.items()
    }
    return rates


@lru_cache(1024)
def _find_model(
    model: str, provider_name: str | None, url: str | None
) -> tuple[types.Provider, types.ModelInfo] | None:
    if _provider_id(provider_name) in _SELF_HOSTED:
        return None
    name, stated = model.lower().removeprefix("models/"), _stated_provider(provider_name, url)
    candidates = [stated.id] if stated else []
    if not stated or stated.id in _CLIENT_MAKERS:
        candidates.append("aws" if _BEDROCK_MODEL.match(name) else "litellm")  # LiteLLM: `provider/model`
    for provider_id in candidates:
        for spelling in (name, name.removeprefix(f"{provider_id}/"), *_without_route(name)):
            with suppress(LookupError):
                provider, info = _TABLE.find_provider_model(spelling, None, provider_id, None)
                if _is_exact(spelling, info):
                    return provider, info
    return None


def _without_route(name: str) -> list[str]:
    """Return the model's id, if the name is a Bedrock ARN or a Vertex AI resource name."""
    return [name.rpartition("/")[2]] if name.startswith(("arn:", "projects/", "publishers/")) else []


def _provider_id(name: str | None) -> str:
    first = (name or "").lower().partition(".")[0]
    return _ALIASES.get(first, first)


@lru_cache(1024)
def _stated_provider(name: str | None, url: str | None) -> types.Provider | None:
    by_url = (provider for provider in _TABLE.providers if url and re.match(provider.api_pattern, url))
    return next(by_url, None) or find_provider_by_id(_TABLE.providers, _provider_id(name))


def _is_exact(name: str, info: types.ModelInfo) -> bool:
    """Return whether the name is the model's. The library also matches those that only start like it."""
    if info.id.startswith("ft:"):  # the price of all fine-tunes of a model
        return True
    return undated(name).endswith(undated(info.id.lower())) or any(
        re.search(text, name) if kind == "regex" else undated(name).endswith(undated(text.lower()))
        for kind, text in _clauses(info.match)
    )


def _clauses(match: Any) -> Iterator[tuple[str, str]]:
    for kind, content in vars(match).items():
        if isinstance(content, list):
            yield from (clause for inner in content for clause in _clauses(inner))
        else:
            yield kind, content


def _extract(usage: dict[str, Any], stated: types.Provider | None) -> dict[str, int]:
    """Read a usage object as its provider means it. An unknown gateway follows the API's maker."""
    for key, maker, flavors in _APIS:
        if key in usage:
            for provider in filter(None, (stated, _stated_provider(maker, None))):
                for flavor in flavors:
                    with suppress(ValueError):
                        _, read = provider.extract_usage(
                            {"usage": usage, "usageMetadata": usage}, api_flavor=flavor
                        )
                        return {unit: int(number) for unit, number in vars(read).items()}
            break
    return {}


def _has_rates_for(
    options: dict[str, str], provider: types.Provider, info: types.ModelInfo, at: datetime
) -> bool:
    """Return whether the library has rates for a tier. Without them it would use the standard ones."""
    if not any(info is own for own in provider.models):  # a reseller's model has standard rates only
        return False
    active = (each for each in info.price_variants or () if not each.constraint or each.constraint.active(at))
    return options.items() <= {option for variant in active for option in variant.when.items()}
