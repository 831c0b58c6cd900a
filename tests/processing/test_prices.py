"""Costs of cached tokens, and of models with no known price."""

from datetime import UTC, datetime

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

import backtrail
from backtrail.llm.usage import read_usage
from backtrail.processing.pricing import Pricing
from backtrail.settings import Settings
from backtrail.trace.raw import Billing, RawSpan


@backtrail.model
def ask(model, **usage):
    backtrail.usage(**({"input": 1000, "cached": 600, "cache_write": 100, "output": 200} | usage))


def test_cache_reads_and_writes_have_their_own_prices(recorded, tmp_path):
    (tmp_path / "backtrail.toml").write_text(
        '[prices]\n"our-model" = {input = 3.00, cached = 0.30, cache_write = 3.75, output = 15.00}'
    )
    ask("our-model-2026-01-31")
    run = recorded().run
    assert (run.cost, run.tokens_in, run.tokens_cached) == (0.004455, 1000, 600)


@pytest.mark.parametrize(
    "model", ["qwen3:4b", "gpt-4o-mini-ours", "claude-sonnet-4-5-tuned", "deepseek-r1:8b"]
)
def test_an_unknown_or_merely_similar_name_has_no_price(recorded, cli, model):
    ask(model)
    assert recorded().run.cost is None
    assert "cost unknown" in cli("show", "last").stdout


def test_a_reported_cost_wins_and_missing_usage_is_not_zero(recorded):
    ask("gpt-4o-mini", cost=0.5)
    assert recorded().run.cost == 0.5
    ask("gpt-4o-mini", input=None, output=None, cached=None)
    assert (recorded().run.cost, recorded().run.tokens_in) == (None, None)


def priced(pricing, model, provider=None, url=None, at=None, **fields):
    call = RawSpan(run="r", id="s", kind="model", name="m", model=model, started_at=at, **fields)
    call.provider, call.provider_url = provider, url
    pricing.price(call)
    return call


@pytest.fixture
def pricing(tmp_path):
    (
        tmp_path / "file"
    ).touch()  # no folder can be made under it, so thousands of rates are not saved one by one
    return Pricing(Settings(dir=tmp_path / "file" / "data", keys=tmp_path / "keys", project=tmp_path))


def test_every_listed_model_costs_what_the_library_says(pricing):
    times = [datetime(2025, 6, 1, hour, tzinfo=UTC) for hour in (3, 20)] + [datetime.now(UTC)]
    parts = {"cache_write_1h_tokens": 40, "output_reasoning_tokens": 50, "web_searches": 2}
    compared, different = 0, []
    for provider in get_snapshot().providers:
        for model in provider.models:
            if not provider.find_model(model.id):
                continue  # the library itself does not know it by its id
            for at, tokens in [(times[0], 1000), (times[1], 300_000), (times[2], 1000), (times[2], 200_001)]:
                usage = genai_prices.Usage(
                    input_tokens=tokens,
                    cache_read_tokens=600,
                    cache_write_tokens=100,
                    output_tokens=200,
                    **parts,
                )
                right = genai_prices.calc_price(
                    usage, model.id, provider_id=provider.id, genai_request_timestamp=at
                )
                counts = {
                    "tokens_in": tokens,
                    "tokens_cached": 600,
                    "tokens_cache_write": 100,
                    "tokens_out": 200,
                }
                cost = priced(pricing, model.id, provider.id, at=at, billing=Billing(parts), **counts).cost
                compared += 1
                if cost is None or abs(cost - float(right.total_price)) > 1e-10:
                    different.append((provider.id, model.id, cost))
    assert compared > 8000
    assert different == []


def chat(**details):
    return {"prompt_tokens": 1000, "completion_tokens": 500} | details


def modalities(**counts):
    return [{"modality": name, "tokenCount": number} for name, number in counts.items()]


@pytest.mark.parametrize(
    ("url", "flavor", "model", "usage"),
    [
        (
            "https://api.anthropic.com",
            "default",
            "claude-sonnet-4-5-20250929",
            {"input_tokens": 10, "output_tokens": 20, "cache_creation_input_tokens": 100_000}
            | {"cache_creation": {"ephemeral_1h_input_tokens": 100_000}, "service_tier": "standard"}
            | {"server_tool_use": {"web_search_requests": 5, "web_fetch_requests": 1}},
        ),
        ("https://api.x.ai/v1", "chat", "grok-4", chat(completion_tokens_details={"reasoning_tokens": 300})),
        (
            "https://api.x.ai/v1",
            "chat",
            "grok-4",
            chat(completion_tokens_details={"reasoning_tokens": 300}, total_tokens=1800),
        ),
        (
            "https://api.openai.com/v1",
            "chat",
            "gpt-5",
            chat(completion_tokens_details={"reasoning_tokens": 300}, total_tokens=1500),
        ),
        (
            "https://api.openai.com/v1",
            "chat",
            "gpt-4o-audio-preview",
            chat(
                prompt_tokens_details={"audio_tokens": 900}, completion_tokens_details={"audio_tokens": 400}
            ),
        ),
        ("https://api.groq.com/openai/v1", "default", "openai/gpt-oss-120b", chat(queue_time=0.1)),
        ("https://api.groq.com/openai/v1", "default", "llama-3.3-70b-versatile", chat()),
        (
            "https://api.perplexity.ai",
            "default",
            "sonar-deep-research",
            chat(total_tokens=1500, reasoning_tokens=9000, citation_tokens=2000, num_search_queries=7),
        ),
        (
            "https://generativelanguage.googleapis.com",
            "default",
            "gemini-2.5-flash",
            {"promptTokenCount": 1000, "candidatesTokenCount": 50, "thoughtsTokenCount": 20}
            | {"toolUsePromptTokenCount": 30, "promptTokensDetails": modalities(TEXT=100, AUDIO=900)},
        ),
        (
            "https://bedrock-runtime.us-east-1.amazonaws.com",
            "default",
            "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
            {"inputTokens": 900, "outputTokens": 50, "cacheReadInputTokens": 80, "cacheWriteInputTokens": 700}
            | {"cacheDetails": [{"ttl": "1h", "inputTokens": 700}]},
        ),
    ],
)
def test_a_providers_usage_counts_and_costs_what_the_library_says(pricing, url, flavor, model, usage):
    response = {"usageMetadata" if "promptTokenCount" in usage else "usage": usage}
    right = genai_prices.extract_usage(response, provider_api_url=url, api_flavor=flavor).usage
    call = priced(pricing, model, "openai", url, **read_usage(response))
    assert (call.tokens_in, call.tokens_out) == (right.input_tokens, right.output_tokens)
    assert call.cost == pytest.approx(
        float(genai_prices.calc_price(right, model, provider_api_url=url).total_price)
    )


@pytest.mark.parametrize(
    ("model", "stated", "listed", "provider"),
    [
        ("openai/gpt-4o", None, "gpt-4o", "openai"),
        ("groq/openai/gpt-oss-120b", None, "openai/gpt-oss-120b", "groq"),
        ("openai/gpt-oss-120b", "groq.chat", "openai/gpt-oss-120b", "groq"),
        ("grok-4", "openai", "grok-4", "x-ai"),
        ("gpt-4o", "strands-agents", "gpt-4o", "openai"),
        ("gemini-2.5-pro", "gcp.vertex_ai", "gemini-2.5-pro", "google"),
        ("claude-sonnet-4-5@20250929", "vertex.anthropic.messages", "claude-sonnet-4-5", "google"),
        *[
            (name, stated, name, "aws")
            for stated in (None, "anthropic", "aws.bedrock")
            for name in (
                "us.anthropic.claude-3-5-sonnet-20241022-v2:0",
                "global.anthropic.claude-haiku-4-5-20251001-v1:0",
                "eu.anthropic.claude-sonnet-4-5-20250929-v1:0",
                "us.amazon.nova-pro-v1:0",
                "meta.llama3-1-70b-instruct-v1:0",
                "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-sonnet-4-20250514-v1:0",
            )
        ],
    ],
)
def test_the_provider_comes_from_the_span_or_else_the_name(pricing, model, stated, listed, provider):
    right = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=1000, output_tokens=500), listed, provider_id=provider
    )
    assert priced(pricing, model, stated, **read_usage(chat())).cost == pytest.approx(
        float(right.total_price)
    )


@pytest.mark.parametrize("stated", ["ollama", "groq"])
def test_another_hosts_price_is_not_used(pricing, stated):
    assert priced(pricing, "deepseek-chat", stated, **read_usage(chat())).cost is None


@pytest.mark.parametrize(
    ("model", "tier", "factor"),
    [
        ("gpt-5", "default", 1),
        ("gpt-5", "flex", 0.5),
        ("gpt-5", "priority", 2),
        ("gpt-5", "scale", None),
        ("gpt-4-turbo", "flex", None),
    ],
)
def test_a_service_tier_is_priced_right_or_not_at_all(pricing, model, tier, factor):
    at = datetime(2026, 12, 1, tzinfo=UTC)
    standard = priced(pricing, model, at=at, **read_usage(chat())).cost
    cost = priced(pricing, model, at=at, **read_usage({"usage": chat(), "service_tier": tier})).cost
    assert cost == (factor and pytest.approx(standard * factor))


def test_the_responses_apis_web_searches_are_billed(pricing):
    searches = [
        {"type": "web_search_call", "action": {"type": kind}} for kind in ["search"] * 5 + ["open_page"]
    ]
    response = {"usage": {"input_tokens": 1000, "output_tokens": 500}, "output": searches}
    assert priced(pricing, "gpt-4o", **read_usage(response)).cost == 0.0575


def test_a_later_process_does_not_load_the_table(script, recorded, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_WORKER", "thread")  # so that the script sees what its worker loads
    source = """
        import sys, backtrail
        backtrail.model(lambda model: backtrail.usage(input=1000, output=0))("gpt-4o-mini")
        print(backtrail.flush(), "genai_prices" in sys.modules)
    """
    assert [script(source).stdout.split() for _ in range(2)] == [["True", "True"], ["True", "False"]]
    assert recorded().run.cost == 0.00015
