"""Reads OpenTelemetry's GenAI attributes, old and new, and those that Pydantic AI and any-agent add."""

from backtrail.ingest.conventions.attributes import Convention, SpanAttributes, text
from backtrail.ingest.span_data import OtelSpanData
from backtrail.llm.messages import parse_embedded_json
from backtrail.trace.values import as_dict

_KINDS = {
    **dict.fromkeys(("chat", "text_completion", "generate_content", "call_llm"), "model"),
    **dict.fromkeys(("invoke_agent", "invoke_workflow"), "run"),
    **dict.fromkeys(("embeddings", "retrieval", "rerank", "create_agent", "agent_handoff"), "other"),
    "apply_guardrail": "other",
    "execute_tool": "tool",
    "agent_step": "step",
}
_PURPOSES = {"retrieval": "retriever", "rerank": "reranker", "apply_guardrail": "guardrail"}
_SIGNS_OF_A_CALL = ("tokens_in", "tokens_out", "messages", "reply", "response_id", "provider", "api")
_MERGED_CALLS = "(merged tools)"  # Google ADK's summary of parallel calls that have spans of their own


def _refine(facts: SpanAttributes, span: OtelSpanData) -> None:
    if "kind" not in facts:
        facts["kind"] = _KINDS.get(text(facts.get("operation")) or "") or _kind_by_content(facts)
    if purpose := _PURPOSES.get(text(facts.get("operation")) or ""):
        facts.setdefault("purpose", purpose)
    if facts.get("tool") == _MERGED_CALLS:
        facts["kind"] = "other"
    if facts["kind"] == "tool":
        facts.setdefault("tool", span.name.removeprefix("execute_tool "))
    elif facts["kind"] == "model" and "any_agent.output" in facts:
        facts.setdefault("reply", _any_agent_reply(parse_embedded_json(facts["any_agent.output"])))
    elif facts["kind"] == "run" and "all_messages" in facts:
        facts.setdefault("messages", facts["all_messages"])
    if "any_agent.output" in facts:
        facts.setdefault("output", facts["any_agent.output"])


def _kind_by_content(facts: SpanAttributes) -> str:
    """Infer the kind of a span that has no `gen_ai.operation.name`, or a non-standard one."""
    if "tool" in facts:
        return "tool"
    if ("model" in facts or "requested_model" in facts) and not facts.keys().isdisjoint(_SIGNS_OF_A_CALL):
        return "model"
    return "run" if "all_messages" in facts else "other"


def _any_agent_reply(output: object) -> object:
    if type(output) is not list or not all("tool.name" in as_dict(call) for call in output):
        return output
    calls = [{"name": call["tool.name"], "arguments": call.get("tool.args")} for call in output]
    return {"role": "assistant", "tool_calls": calls}


CONVENTION = Convention(
    names={
        "operation": ["gen_ai.operation.name"],
        "provider": ["gen_ai.provider.name", "gen_ai.system"],
        "requested_model": ["gen_ai.request.model"],
        "model": ["gen_ai.response.model"],
        "response_id": ["gen_ai.response.id"],
        "tokens_in": ["gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens"],
        "tokens_out": ["gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens"],
        "tokens_cached": [
            "gen_ai.usage.cache_read.input_tokens",
            "gen_ai.usage.cache_read_input_tokens",
            "gen_ai.usage.details.cache_read_tokens",
            "gen_ai.usage.input_tokens.cached",
            "gen_ai.usage.cached_tokens",
        ],
        "tokens_cache_write": [
            "gen_ai.usage.cache_creation.input_tokens",
            "gen_ai.usage.cache_creation_input_tokens",
            "gen_ai.usage.cache_write.input_tokens",
            "gen_ai.usage.cache_write_input_tokens",
            "gen_ai.usage.details.cache_write_tokens",
        ],
        "tokens_total": ["gen_ai.usage.total_tokens", "llm.usage.total_tokens"],
        "tokens_reasoning": ["gen_ai.usage.reasoning.output_tokens", "gen_ai.usage.reasoning_tokens"],
        "input_audio_tokens": ["gen_ai.usage.audio.input_tokens", "gen_ai.usage.details.input_audio_tokens"],
        "output_audio_tokens": [
            "gen_ai.usage.audio.output_tokens",
            "gen_ai.usage.details.output_audio_tokens",
        ],
        "cache_audio_read_tokens": ["gen_ai.usage.details.cache_audio_read_tokens"],
        "cache_write_1h_tokens": ["gen_ai.usage.details.cache_write_1h_tokens"],
        "web_searches": ["gen_ai.usage.details.web_searches", "gen_ai.usage.details.web_search_requests"],
        "service_tier": ["openai.response.service_tier", "gen_ai.openai.response.service_tier"],
        "requested_tier": ["openai.request.service_tier", "gen_ai.openai.request.service_tier"],
        "finish_reason": ["gen_ai.response.finish_reasons", "gen_ai.response.finish_reason"],
        "cost": ["gen_ai.usage.cost"],
        "estimated_cost": ["operation.cost"],  # Pydantic AI's, from genai-prices
        "messages": ["gen_ai.input.messages", "gen_ai.prompt", "gen_ai.request.messages"],
        "reply": ["gen_ai.output.messages", "gen_ai.completion"],
        "system": ["gen_ai.system_instructions"],
        "tools": ["gen_ai.tool.definitions"],
        "prompt": ["gen_ai.prompt.name"],
        "prompt_version": ["gen_ai.prompt.version"],
        "tool": ["gen_ai.tool.name"],
        "call_id": ["gen_ai.tool.call.id"],
        "input": [
            "gen_ai.tool.call.arguments",
            "gen_ai.tool.args",
            "gen_ai.tool.input",
            "tool_arguments",
            "gen_ai.retrieval.query.text",
        ],
        "output": [
            "gen_ai.tool.call.result",
            "gen_ai.tool.output",
            "tool_response",
            "final_result",
            "gen_ai.retrieval.documents",
        ],
        "agent": ["gen_ai.agent.name", "agent_name"],
        "conversation": ["gen_ai.conversation.id"],
        "all_messages": ["pydantic_ai.all_messages", "all_messages_events"],
        "any_agent.output": ["gen_ai.output"],
    },
    families={"gen_ai.request.": "request"},
    ignored=(
        *("gen_ai.usage.", "gen_ai.aggregated_usage.", "gen_ai.tool.", "gen_ai.agent.", "gen_ai.output."),
        *(
            "gen_ai.event.",
            "logfire.",
            "pydantic_ai.",
            "model_request_parameters",
            "model_name",
        ),
    ),
    markers=("operation", "tool", "model", "requested_model", "all_messages"),
    refine=_refine,
)
