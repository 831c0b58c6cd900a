"""Costs of cached tokens, and of models with no known price."""

from datetime import UTC, datetime

import genai_prices
import pytest

import backtrail
from backtrail.processing.price_table import look_up
from backtrail.trace.raw import RawSpan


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


@pytest.mark.parametrize("tokens", [1000, 200_000, 200_001])
@pytest.mark.parametrize(
    "at", [datetime(2025, 6, 1, hour, tzinfo=UTC) for hour in (3, 20)] + [datetime.now(UTC)], ids="abc"
)
@pytest.mark.parametrize(
    ("model", "provider"),
    [
        ("gpt-4o-mini-2024-07-18", None),
        ("claude-sonnet-4-5-20250929", None),
        ("claude-sonnet-4-20250514", None),
        ("gemini-2.5-pro", None),
        ("deepseek-chat", None),
        ("openai/gpt-4o", "litellm"),
        ("us.anthropic.claude-3-5-sonnet-20241022-v2:0", "aws"),
    ],
)
def test_tariffs_agree_with_the_tables_own_calculation(model, provider, at, tokens):
    counts = {"tokens_in": tokens, "tokens_cached": 600, "tokens_cache_write": 100, "tokens_out": 200}
    usage = genai_prices.Usage(
        input_tokens=tokens, cache_read_tokens=600, cache_write_tokens=100, output_tokens=200
    )
    expected = genai_prices.calc_price(usage, model, provider_id=provider, genai_request_timestamp=at)
    cost = look_up(model).cost(RawSpan(run="r", id="s", kind="model", name="m", started_at=at, **counts))
    assert cost == pytest.approx(float(expected.total_price))


def test_a_later_process_does_not_load_the_table(script, recorded):
    source = """
        import sys, backtrail
        backtrail.model(lambda model: backtrail.usage(input=1000, output=0))("gpt-4o-mini")
        print(backtrail.flush(), "genai_prices" in sys.modules)
    """
    assert [script(source).stdout.split() for _ in range(2)] == [["True", "True"], ["True", "False"]]
    assert recorded().run.cost == 0.00015
