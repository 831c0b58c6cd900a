"""The Vercel AI SDK's `ai.*` attributes. From version 7 it sends GenAI attributes instead."""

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
        tags=metadata if facts["kind"] == "run" else None,
    )
    for fact, value in found.items():
        facts.setdefault(fact, value)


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
        "tool": ["ai.toolCall.name"],
        "call_id": ["ai.toolCall.id"],
        "input": ["ai.toolCall.args", "ai.toolCall.input"],
        "output": ["ai.toolCall.result", "ai.toolCall.output"],
    },
    families={"ai.settings.": "request", "ai.telemetry.metadata.": "vercel.metadata"},
    ignored=(
        *("ai.usage.", "ai.request.headers.", "ai.prompt.", "ai.response.providerMetadata", "ai.embedding"),
        *("operation.name", "resource.name"),
    ),
    markers=("vercel.operation",),
    refine=_refine,
)
