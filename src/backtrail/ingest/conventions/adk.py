"""Reads the content that Google's Agent Development Kit sends beside its GenAI attributes."""

from backtrail.ingest.conventions.attributes import Convention, SpanAttributes, present
from backtrail.ingest.span_data import OtelSpanData
from backtrail.llm.messages import parse_embedded_json
from backtrail.trace.values import as_dict


def _refine(facts: SpanAttributes, span: OtelSpanData) -> None:
    request = as_dict(parse_embedded_json(facts["adk.request"]))
    config = as_dict(request.get("config"))
    response = as_dict(parse_embedded_json(facts.get("adk.response")))
    found = present(
        response=response,
        messages=request.get("contents"),
        system=config.get("system_instruction"),
        tools=config.get("tools"),
        reply=response.get("content"),
    )
    for fact, value in found.items():
        facts.setdefault(fact, value)


CONVENTION = Convention(
    names={
        "adk.request": ["gcp.vertex.agent.llm_request"],
        "adk.response": ["gcp.vertex.agent.llm_response"],
        "input": ["gcp.vertex.agent.tool_call_args"],
        "output": ["gcp.vertex.agent.tool_response"],
        "conversation": ["gcp.vertex.agent.session_id"],
    },
    ignored=("gcp.vertex.agent.",),
    markers=("adk.request",),
    refine=_refine,
)
