"""Detects a reply that the provider cut short or refused."""

from typing import Any

from backtrail.trace.records import FinishReason

_LENGTH = ("length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded")
_REFUSAL = (
    *("refusal", "content_filter", "content_filtered", "guardrail_intervened", "error_toxic"),
    *("safety", "recitation", "blocklist", "prohibited_content", "spii", "image_safety"),  # Gemini
)
_REASONS: dict[str, FinishReason] = {**dict.fromkeys(_LENGTH, "length"), **dict.fromkeys(_REFUSAL, "refusal")}
_REASON_KEYS = {"finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason"}
# Where responses, and the envelopes of frameworks, keep the reason or a refusal.
_ALTERNATIVES = {"choices", "candidates", "generations"}
_CONTAINERS = {
    *("message", "output", "content", "kwargs", "data", "promptFeedback", "prompt_feedback"),
    *("generation_info", "response_metadata", "additional_kwargs"),
}
_MAX_DEPTH = 8


def finish_reason(stated: Any) -> FinishReason | None:
    """Translate a provider's word for why a reply ended. A normal ending gives None."""
    if type(stated) is list and stated:
        stated = stated[0]
    if type(stated) is not str:
        return None
    return _REASONS.get(stated.rpartition(".")[2].lower().replace("-", "_"))


def read_finish_reason(output: Any, depth: int = _MAX_DEPTH) -> FinishReason | None:
    """Return why a reply is incomplete, from a whole response or message of any provider."""
    if type(output) is list and depth:
        return next(filter(None, (read_finish_reason(item, depth - 1) for item in output)), None)
    if type(output) is not dict or not depth:
        return None
    for key, value in output.items():
        found = None
        if not value:
            continue
        if key in _REASON_KEYS:
            found = finish_reason(value)
        elif key in ("refusal", "blockReason", "block_reason") and type(value) is str:
            found = "refusal"
        elif key == "incomplete_details" and type(value) is dict:
            found = finish_reason(value.get("reason"))
        elif key in _ALTERNATIVES and type(value) is list:
            found = read_finish_reason(value[0], depth - 1)
        elif key in _CONTAINERS:
            found = read_finish_reason(value, depth - 1)
        if found:
            return found
    return None
