"""Reads OpenLLMetry (Traceloop) attributes: numbered prompts, completions and entities."""

from typing import Any

from backtrail.ingest.conventions import langgraph
from backtrail.ingest.conventions.attributes import Convention, SpanAttributes, indexed, listed, present, text
from backtrail.ingest.span_data import OtelSpanData
from backtrail.llm.messages import parse_embedded_json, read_reply
from backtrail.trace.values import as_dict, objects

_ENTITIES = {"workflow": "run", "agent": "run", "tool": "tool", "task": "other"}
_REQUESTS = {"chat": "model", "completion": "model", "embedding": "other", "rerank": "other"}


def _refine(facts: SpanAttributes, span: OtelSpanData) -> None:
    entity = text(facts.get("traceloop.kind")) or ""
    kind = _REQUESTS.get(text(facts.get("traceloop.request")) or "") or _ENTITIES.get(entity)
    name = facts.get("traceloop.name")
    properties = as_dict(facts.get("traceloop.properties"))
    found = present(
        kind=None if kind == "other" and entity and "operation" in facts else kind,
        tool=(name or span.name.removesuffix(".tool")) if kind == "tool" else None,
        agent=name if entity == "agent" else None,
        messages=[_message(item, "user") for item in indexed(facts.get("traceloop.prompts")).values()],
        reply=[_message(item, "assistant") for item in indexed(facts.get("traceloop.completions")).values()],
        finish_reason=as_dict(facts.get("traceloop.completions")).get("0.finish_reason"),
        tools=list(indexed(facts.get("traceloop.functions")).values()),
        user=properties.get("user_id"),
        session=properties.get("session_id"),
    )
    if read_reply(found.get("reply")).calls and not read_reply(parse_embedded_json(facts.get("reply"))).calls:
        facts.pop("reply", None)  # LiteLLM's `gen_ai.output.messages` leaves the calls out
    for fact, value in found.items():
        facts.setdefault(fact, value)
    if kind == "tool":
        _unwrap_tool_call(facts)
    elif entity:
        for side in ("input", "output"):
            facts[side] = as_dict(parse_embedded_json(facts.get(side))).get(f"{side}s") or facts.get(side)
    langgraph.refine(facts, span, properties)


def _message(item: dict[str, Any], role: str) -> dict[str, Any]:
    calls = listed(item, "tool_calls.")
    if "function_call.name" in item:
        calls.append({"name": item["function_call.name"], "arguments": item.get("function_call.arguments")})
    message = present(
        role=item.get("role") or role,
        content=item.get("content"),
        tool_calls=[
            {name.removeprefix("function."): value for name, value in call.items()} for call in calls
        ],
        tool_call_id=item.get("tool_call_id"),
    )
    blocks = parse_embedded_json(item.get("content"))
    if message["role"] != "tool" and objects(blocks) and all("type" in as_dict(block) for block in blocks):
        message["content"] = blocks
    return message


def _unwrap_tool_call(facts: SpanAttributes) -> None:
    """Extract the arguments and result from the Python call or LangChain callback that it recorded."""
    call, result = (
        as_dict(parse_embedded_json(facts.get("input"))),
        as_dict(parse_embedded_json(facts.get("output"))),
    )
    if "input_str" in call:
        facts["input"] = call.get("inputs") or as_dict(call.get("kwargs")).get("inputs") or call["input_str"]
    elif call.keys() == {"args", "kwargs"} and not call["args"]:
        facts["input"] = call["kwargs"]
    if result.keys() == {"output", "kwargs"}:
        facts["output"] = result["output"]


CONVENTION = Convention(
    names={
        "traceloop.kind": ["traceloop.span.kind"],
        "traceloop.request": ["llm.request.type"],
        "traceloop.name": ["traceloop.entity.name"],
        "input": ["traceloop.entity.input"],
        "output": ["traceloop.entity.output"],
        "prompt": ["traceloop.prompt.key"],
        "prompt_version": ["traceloop.prompt.version"],
        "url": ["gen_ai.openai.api_base"],
        "user": ["llm.user", "gen_ai.user"],
    },
    families={
        "gen_ai.prompt.": "traceloop.prompts",
        "gen_ai.completion.": "traceloop.completions",
        "llm.request.functions.": "traceloop.functions",
        "traceloop.association.properties.": "traceloop.properties",
    },
    ignored=("llm.usage.", "llm.headers", "gen_ai.task.", "traceloop."),
    markers=("traceloop.kind", "traceloop.request", "traceloop.prompts", "traceloop.completions"),
    refine=_refine,
)
