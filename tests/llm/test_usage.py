"""Usage under each source's names, and replies that were cut short or refused."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backtrail.llm.finish import read_finish_reason
from backtrail.llm.usage import read_usage

USAGES = {
    "chat": {
        "usage": {
            "prompt_tokens": 1000,
            "completion_tokens": 200,
            "prompt_tokens_details": {"cached_tokens": 600},
        }
    },
    "anthropic": {"input_tokens": 400, "output_tokens": 200, "cache_read_input_tokens": 600},
    "litellm": {"prompt_tokens": 1000, "completion_tokens": 200, "cache_read_input_tokens": 600},
    "deepseek": {"prompt_tokens": 1000, "completion_tokens": 200, "prompt_cache_hit_tokens": 600},
    "bedrock": {"usage": {"inputTokens": 400, "outputTokens": 200, "cacheReadInputTokens": 600}},
    "gemini": {
        "usageMetadata": {
            "promptTokenCount": 1000,
            "candidatesTokenCount": 150,
            "thoughtsTokenCount": 50,
            "cachedContentTokenCount": 600,
        }
    },
    "adk": {
        "usage_metadata": {
            "prompt_token_count": 1000,
            "candidates_token_count": 200,
            "cached_content_token_count": 600,
        }
    },
    "langchain": {
        "type": "ai",
        "data": {
            "usage_metadata": {
                "input_tokens": 1000,
                "output_tokens": 200,
                "input_token_details": {"cache_read": 600},
            }
        },
    },
    "pydantic-ai": {
        "input_tokens": 1000,
        "output_tokens": 200,
        "cache_read_tokens": 600,
        "details": {"input_tokens": 400, "cache_read_input_tokens": 600},
    },
    "codex": {
        "input_tokens": 1000,
        "cached_input_tokens": 600,
        "cache_write_input_tokens": 0,
        "output_tokens": 200,
        "reasoning_output_tokens": 50,
        "total_tokens": 1200,
    },
    "inspect": {
        "input_tokens": 400,
        "output_tokens": 200,
        "input_tokens_cache_read": 600,
        "total_tokens": 1200,
    },
    "vercel": {
        "inputTokens": 1000,
        "outputTokens": 150,
        "reasoningTokens": 50,
        "cachedInputTokens": 600,
        "totalTokens": 1200,
    },
}


@pytest.mark.parametrize("source", USAGES)
def test_every_source_gives_the_same_counts(source):
    usage = read_usage(USAGES[source])
    assert (usage["tokens_in"], usage["tokens_cached"], usage["tokens_out"]) == (1000, 600, 200)


def test_zeros_mean_unknown_except_in_an_answer_from_langchains_cache():
    assert read_usage({"usage": {"prompt_tokens": 0, "completion_tokens": 0}}) == {}
    cached = {"usage_metadata": {"input_tokens": 1000, "output_tokens": 100, "total_cost": 0}}
    assert read_usage(cached) == {"tokens_in": 0, "tokens_out": 0, "cost": 0}


@pytest.mark.parametrize(
    ("response", "reason"),
    [
        ({"choices": [{"finish_reason": "length"}]}, "length"),
        ({"choices": [{"finish_reason": "stop", "message": {"refusal": "I cannot."}}]}, "refusal"),
        (
            {
                "choices": [
                    {"finish_reason": "stop", "message": {"refusal": None}},
                    {"finish_reason": "length"},
                ]
            },
            None,
        ),
        ({"incomplete_details": {"reason": "max_output_tokens"}}, "length"),
        ({"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}]}, "refusal"),
        ({"stop_reason": "max_tokens"}, "length"),
        ({"stopReason": "guardrail_intervened"}, "refusal"),
        ({"candidates": [{"finishReason": "MAX_TOKENS"}]}, "length"),
        ({"promptFeedback": {"blockReason": "SAFETY"}}, "refusal"),
        ({"generations": [[{"generation_info": {"finish_reason": "content_filter"}}]]}, "refusal"),
        ({"stop_reason": "tool_use", "content": [{"type": "tool_use", "input": {"refusal": "x"}}]}, None),
    ],
)
def test_an_incomplete_reply_is_recognised(response, reason):
    assert read_finish_reason(response) == reason


KEYS = st.sampled_from(
    [
        "usage",
        "input_tokens",
        "output_tokens",
        "promptTokenCount",
        "thoughtsTokenCount",
        "output",
        "type",
        "action",
        "service_tier",
        "choices",
        "finish_reason",
        "message",
        "incomplete_details",
        "reason",
        "status",
        "total_cost",
    ]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=5),
)


@given(JSON)
@settings(derandomize=True, max_examples=150, deadline=None)
def test_any_shape_is_read_without_an_error(value):
    assert read_usage(value).get("tokens_in", 0) >= 0
    assert read_finish_reason(value) in (None, "length", "refusal")
