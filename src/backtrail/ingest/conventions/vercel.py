"""Reads the Vercel AI SDK's `ai.*` attributes. From version 7 it sends GenAI attributes instead."""

from typing import Any

from backtrail.ingest.conventions.attributes import Convention, SpanAttributes, present, text
from backtrail.ingest.span_data import OtelSpanData
from backtrail.llm.messages import parse_embedded_json
from backtrail.trace.values import as_dict

_AGENTS = {"ai.generateText", "ai.streamText", "ai.generateObject", "ai.streamObject"}


def kind_of_operation(operation: str) -> str:
    if operation == "ai.toolCall":
        return "tool"
    if operation.endswith((".doGenerate", ".doStream")):
        return "model"
    return "run" if operation in _AGENTS else "other"


def _refine(facts: SpanAttributes, span: OtelSpanData) -> None:
    facts["kind"] = kind_of_operation(text(facts["vercel.operation"]) or "")
    metadata = as_dict(facts.get("vercel.metadata"))
    answer = facts.get("vercel.text")
    reply = present(content=answer, tool_calls=parse_embedded_json(facts.get("vercel.calls")))
    prompt = parse_embedded_json(facts.get("vercel.prompt"))
    tools = facts.get("vercel.tools")
    found = present(
        reply={"role": "assistant", **reply} if reply else None,
        output=answer,
        input=as_dict(prompt).get("prompt") or prompt,
        tools=[parse_embedded_json(tool) for tool in tools] if type(tools) is list else None,
        user=metadata.pop("userId", None),
        session=metadata.pop("sessionId", None),
        response=_response(facts) if facts["kind"] == "model" else None,
        service_tier=as_dict(_metadata(facts).get("openai")).get("serviceTier"),
        tags=metadata if facts["kind"] == "run" else None,
    )
    for fact, value in found.items():
        facts.setdefault(fact, value)


def _metadata(facts: SpanAttributes) -> dict[str, Any]:
    return as_dict(parse_embedded_json(facts.get("vercel.provider_metadata")))


def _response(facts: SpanAttributes) -> dict[str, Any] | None:
    """Return the provider's own usage. Before version 6, the SDK's counts leave out caches and reasoning."""
    metadata = _metadata(facts)
    if usage := as_dict(metadata.get("google") or metadata.get("vertex")).get("usageMetadata"):
        return {"usage": usage}
    anthropic = as_dict(metadata.get("anthropic"))
    counts = {"input_tokens": facts.get("tokens_in"), "output_tokens": facts.get("tokens_out")}
    if "input_tokens" in (usage := as_dict(anthropic.get("usage"))):
        return {
            "usage": usage | present(output_tokens=counts["output_tokens"])
        }  # a stream's is from its start
    is_anthropic = str(facts.get("provider")).startswith(("anthropic", "vertex.anthropic", "amazon-bedrock"))
    if not is_anthropic or "vercel.uncached" in facts:  # version 6, whose input count includes the caches
        return None
    bedrock = as_dict(as_dict(metadata.get("bedrock")).get("usage"))
    read = anthropic.get("cacheReadInputTokens") or bedrock.get("cacheReadInputTokens")
    written = anthropic.get("cacheCreationInputTokens") or bedrock.get("cacheWriteInputTokens")
    counts["cache_read_input_tokens"] = read or facts.get("tokens_cached")
    counts["cache_creation_input_tokens"] = written or facts.get("tokens_cache_write")
    return {"usage": counts}


CONVENTION = Convention(
    names={
        "vercel.operation": ["ai.operationId"],
        "vercel.text": ["ai.response.text", "ai.response.object", "ai.result.text", "ai.result.object"],
        "vercel.calls": ["ai.response.toolCalls", "ai.result.toolCalls"],
        "vercel.prompt": ["ai.prompt"],
        "vercel.tools": ["ai.prompt.tools"],
        "agent": ["ai.telemetry.functionId"],
        "messages": ["ai.prompt.messages"],
        "requested_model": ["ai.model.id"],
        "model": ["ai.response.model"],
        "provider": ["ai.model.provider"],
        "response_id": ["ai.response.id"],
        "tokens_in": ["ai.usage.inputTokens", "ai.usage.promptTokens"],
        "tokens_out": ["ai.usage.outputTokens", "ai.usage.completionTokens"],
        "tokens_cached": ["ai.usage.cachedInputTokens", "ai.usage.inputTokenDetails.cacheReadTokens"],
        "tokens_cache_write": ["ai.usage.inputTokenDetails.cacheWriteTokens"],
        "tokens_total": ["ai.usage.totalTokens"],
        "tokens_reasoning": ["ai.usage.reasoningTokens", "ai.usage.outputTokenDetails.reasoningTokens"],
        "vercel.uncached": ["ai.usage.inputTokenDetails.noCacheTokens"],
        "vercel.provider_metadata": ["ai.response.providerMetadata"],
        "finish_reason": ["ai.response.finishReason", "ai.finishReason"],
        "tool": ["ai.toolCall.name"],
        "call_id": ["ai.toolCall.id"],
        "input": ["ai.toolCall.args", "ai.toolCall.input"],
        "output": ["ai.toolCall.result", "ai.toolCall.output"],
    },
    families={"ai.settings.": "request", "ai.telemetry.metadata.": "vercel.metadata"},
    ignored=(
        *("ai.usage.", "ai.request.headers.", "ai.prompt.", "ai.embedding"),
        *("operation.name", "resource.name"),
    ),
    markers=("vercel.operation",),
    refine=_refine,
)
