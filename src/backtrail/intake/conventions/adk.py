"""Google's Agent Development Kit, which sends GenAI attributes but keeps content under names of its own."""

from backtrail.intake.conventions.facts import Convention, Facts, fields, present
from backtrail.intake.observed import Observed
from backtrail.trace.messages import unquoted


def _refine(facts: Facts, span: Observed) -> None:
    request = fields(unquoted(facts["adk.request"]))
    config = fields(request.get("config"))
    found = present(
        messages=request.get("contents"),
        system=config.get("system_instruction"),
        tools=config.get("tools"),
        reply=fields(unquoted(facts.get("adk.response"))).get("content"),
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
