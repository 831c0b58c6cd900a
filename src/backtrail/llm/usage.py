"""Reads token usage under the names that providers, frameworks and logs give it."""

import math
from collections.abc import Iterator
from typing import Any

from backtrail.llm.providers import whole_response
from backtrail.trace.raw import Billing, RawSpan
from backtrail.trace.values import as_dict, decode, objects

_MAX_COUNT = 2**40
_MAX_DEPTH = 6

# Each count's names, as dotted paths in lower case without underscores, so that `inputTokens` and
# `input_tokens` are one name. The counts are named as in genai-prices.
_NAMES = {
    "input_tokens": "inputtokens prompttokens prompttokencount requesttokens promptevalcount tokenssent "
    "inputtokencount tokens.inputtokens",
    "output_tokens": "outputtokens completiontokens candidatestokencount responsetokens evalcount "
    "tokensreceived outputtokencount tokens.outputtokens",
    "total": "totaltokens totaltokencount",
    "cache_read_tokens": "cachereadinputtokens cachereadtokens cachedtokens cachedinputtokens "
    "cachedcontenttokencount promptcachehittokens inputtokenscacheread in.cachedtokens in.cacheread "
    "in.cachereadtokens in.cachereadinputtokens in.prioritycacheread in.flexcacheread",
    "cache_write_tokens": "cachecreationinputtokens cachewriteinputtokens cachewritetokens "
    "inputtokenscachewrite in.cachewritetokens in.cachecreation in.cachecreationtokens",
    "cache_write_5m_tokens": "cachecreation.ephemeral5minputtokens in.ephemeral5minputtokens "
    "cachewrite5mtokens in.cachecreationtokendetails.ephemeral5minputtokens",
    "cache_write_1h_tokens": "cachecreation.ephemeral1hinputtokens in.ephemeral1hinputtokens "
    "cachewrite1htokens in.cachecreationtokendetails.ephemeral1hinputtokens",
    "output_reasoning_tokens": "reasoningtokens reasoningoutputtokens thoughtstokencount "
    "outputreasoningtokens out.reasoningtokens out.thinkingtokens out.reasoning",
    "input_tool_tokens": "tooluseprompttokencount",
    "input_audio_tokens": "inputaudiotokens in.audiotokens in.audio",
    "output_audio_tokens": "outputaudiotokens out.audiotokens out.audio",
    "cache_audio_read_tokens": "cacheaudioreadtokens",
    "web_searches": "websearches servertooluse.websearchrequests details.websearchrequests",
    "cost": "cost totalcost costusd totalcostusd instancecost",
    "implied": "in.texttokens out.texttokens in.nocachetokens promptcachemisstokens",  # by the other counts
}
_COUNTS = {name: unit for unit, names in _NAMES.items() for name in names.split()}
_DETAILS = {
    **dict.fromkeys(("prompttokensdetails", "inputtokensdetails", "inputtokendetails"), "in"),
    **dict.fromkeys(("completiontokensdetails", "outputtokensdetails", "outputtokendetails"), "out"),
}
_FIELDS = {
    "input_tokens": "tokens_in",
    "output_tokens": "tokens_out",
    "cache_read_tokens": "tokens_cached",
    "cache_write_tokens": "tokens_cache_write",
}
# Anthropic and Bedrock use these names, and leave such tokens out of their input count.
_CACHE_BESIDE_INPUT = {"cachereadinputtokens", "cachecreationinputtokens", "cachewriteinputtokens"}
# Where a response, or a framework's envelope around one, keeps its usage.
_USAGE_KEYS = ("usage_metadata", "usageMetadata", "usage", "token_usage", "tokenUsage", "model_stats")
_ENVELOPES = (
    "generations",
    "message",
    "kwargs",
    "data",
    "response_metadata",
    "llm_output",
    "response",
    "raw",
)
_OPTIONS = {"service_tier": "service_tier", "serviceTier": "service_tier", "speed": "speed"}
_STANDARD = {"default", "auto", "standard", "standard_only", "on_demand", "unspecified"}


def amount(value: Any) -> float | None:
    """Return the value as a count or a cost, if it can be one. It may be written as a string."""
    if value is None or type(value) is bool:
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and 0 <= number < _MAX_COUNT else None


def count(value: Any) -> int | None:
    number = amount(value)
    return None if number is None else int(number)


def set_usage(span: RawSpan, source: Any, request: Any = None) -> None:
    """Set a model span's tokens, cost and billing details from a response, a message or a usage object."""
    for field, value in read_usage(source, request).items():
        setattr(span, field, value)


def set_returned_usage(span: RawSpan) -> None:
    """Set the usage of a `@model` function that returned a provider's response, or yielded its stream.

    If `usage()` stated other counts, those stand.
    """
    if span.instrumentation != "decorator" or type(span.output) is not bytes or b'"usage' not in span.output:
        return
    try:
        response = whole_response(decode(span.output))
    except (ValueError, RecursionError):
        return
    fields = read_usage(response) if find_usage(response) else {}
    if not fields or span.tokens_in not in (None, fields.get("tokens_in")):
        return
    for field, value in fields.items():
        if field == "tokens_out" or getattr(span, field) is None:  # the output may lack the reasoning
            setattr(span, field, value)
    if span.model in (None, span.requested_model) and type(model := as_dict(response).get("model")) is str:
        span.model = model


def read_usage(source: Any, request: Any = None) -> dict[str, Any]:
    """Return the usage in a response, a message or a usage object, as fields of a `RawSpan`.

    `tokens_in` includes cache reads and writes, and `tokens_out` reasoning, however the source counts them.
    The service tier in the `request` counts unless the response names another.
    """
    holder, usage = find_usage(source) or ({}, as_dict(source))
    if usage.get("total_cost") == 0 and "input_cost" not in usage and usage is holder.get("usage_metadata"):
        return {"tokens_in": 0, "tokens_out": 0, "cost": 0.0}  # LangChain's mark on an answer from its cache
    stated = dict(_numbers(usage))
    counts: dict[str, int] = {}
    for name, number in stated.items():
        if (unit := _COUNTS.get(name)) and unit != "cost":
            counts[unit] = max(int(number), counts.get(unit, 0))
    if not (counts.get("input_tokens") or counts.get("output_tokens")):
        return {}  # no real call uses nothing: these zeros stand for unknown
    certain = _make_inclusive(counts, stated)
    fields: dict[str, Any] = {field: counts.pop(unit) for unit, field in _FIELDS.items() if unit in counts}
    cost = next((stated[name] for name in _NAMES["cost"].split() if name in stated), None)
    if cost is not None:
        fields["cost"] = cost
    counts.update(_hosted_searches(holder))
    # LangChain's own counts leave out web searches and the tier, but it keeps the provider's beside them.
    metadata = as_dict(holder.get("response_metadata"))
    original = as_dict(metadata.get("usage"))
    if searches := count(as_dict(original.get("server_tool_use")).get("web_search_requests")):
        counts["web_searches"] = searches
    billing = Billing(
        units={
            unit: number for unit, number in counts.items() if number and unit not in ("total", "implied")
        },
        options=billing_options(as_dict(request), holder, metadata, original, usage),
    )
    if not certain or any(map(_is_unread, stated.items())):
        billing.usage = usage
    if billing.units or billing.options or billing.usage:
        fields["billing"] = billing
    return fields


def find_usage(source: Any, depth: int = _MAX_DEPTH) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Return the object that holds a usage object, and the usage object."""
    if type(source) is list and source and depth:
        return find_usage(source[0], depth - 1)
    if type(source) is not dict or not depth:
        return None
    for key in _USAGE_KEYS:
        if type(usage := source.get(key)) is dict and usage:
            return source, usage
    if type(usage := as_dict(source.get("x_groq")).get("usage")) is dict:  # in the last chunk of a stream
        return source, usage
    return next(
        filter(None, (find_usage(source[key], depth - 1) for key in _ENVELOPES if key in source)), None
    )


def billing_options(*holders: dict[str, Any]) -> dict[str, str]:
    """Return the service tier and speed that these objects state, unless they are the standard ones."""
    options = {}
    for holder in holders:
        for key, option in _OPTIONS.items():
            value = holder.get(key)
            value = value.get("type") if type(value) is dict else value  # Bedrock
            if type(value) is str and value:
                options[option] = value.lower()
    return {option: value for option, value in options.items() if value not in _STANDARD}


def _numbers(usage: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in usage.items():
        if value is None:
            continue
        name = key.replace("_", "").lower()
        if type(value) is dict:
            if prefix.count(".") < 2:
                yield from _numbers(value, f"{prefix}{_DETAILS.get(name, name)}.")
        elif type(value) is list:
            # Gemini and Bedrock list their details. Text is what the other counts imply.
            yield prefix + name, sum(item.get("modality") != "TEXT" for item in objects(value))
        elif (number := amount(value)) is not None:
            yield prefix + name, number


def _is_unread(stated: tuple[str, float]) -> bool:
    name, number = stated
    return bool(number) and name not in _COUNTS and not name.endswith(("time", "duration"))


def _make_inclusive(counts: dict[str, int], stated: dict[str, float]) -> bool:
    """Add what the source reports beside its input and output counts. Return whether that is certain."""
    by_lifetime = counts.get("cache_write_5m_tokens", 0) + counts.get("cache_write_1h_tokens", 0)
    if by_lifetime > counts.get("cache_write_tokens", 0):
        counts["cache_write_tokens"] = by_lifetime
    cache = counts.get("cache_read_tokens", 0) + counts.get("cache_write_tokens", 0)
    reasoning = counts.get("output_reasoning_tokens", 0)
    if "prompttokencount" in stated:  # Gemini, which also leaves out counts of zero
        counts["input_tokens"] += counts.get("input_tool_tokens", 0)
        counts["output_tokens"] = counts.get("output_tokens", 0) + reasoning
        return True
    tokens_in, tokens_out = counts.get("input_tokens", 0), counts.get("output_tokens", 0)
    missing = counts.get("total", 0) - tokens_in - tokens_out  # what the total holds besides the two
    by_name = "inputtokens" in stated and any(map(stated.get, _CACHE_BESIDE_INPUT))
    by_name = by_name and "cachedinputtokens" not in stated  # Codex, whose input count includes them
    if "input_tokens" in counts and (by_name or cache > tokens_in or missing in (cache, cache + reasoning)):
        counts["input_tokens"] += cache
        missing -= cache
    if "output_tokens" in counts and reasoning and (reasoning > tokens_out or missing == reasoning):
        counts["output_tokens"] += reasoning
        missing -= reasoning
    return not reasoning or missing == 0 or "out.thinkingtokens" in stated


def _hosted_searches(response: dict[str, Any]) -> dict[str, int]:
    """Count the searches that the Responses API bills for but leaves out of its usage."""
    searches: dict[str, int] = {}
    for item in objects(response.get("output")):
        kind, action = item.get("type"), as_dict(item.get("action")).get("type", "search")
        if kind in ("web_search_call", "file_search_call") and action == "search":
            unit = "web_searches" if kind == "web_search_call" else "storage_searches"
            searches[unit] = searches.get(unit, 0) + (item.get("status") != "failed")
    return searches
