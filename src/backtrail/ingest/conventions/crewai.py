"""Reads CrewAI's spans, on which OpenInference records the crew's configuration as the input."""

import re

from backtrail.ingest.conventions.attributes import Convention, SpanAttributes, text
from backtrail.ingest.span_data import OtelSpanData
from backtrail.llm.messages import parse_embedded_json
from backtrail.trace.values import as_dict, objects

_UNNAMED = re.compile(r"Crew(?:_[0-9a-f-]+)?")
_CONFIGURATION = {"agent", "context", "tools"}  # the arguments of a task's method


def _refine(facts: SpanAttributes, span: OtelSpanData) -> None:
    given = parse_embedded_json(facts.get("input"))
    if "crewai.tasks" in facts:
        tasks = objects(parse_embedded_json(facts["crewai.tasks"]))
        inputs = given["inputs"] if as_dict(given).keys() == {"inputs"} else given
        facts["kind"] = "run"
        facts["input"] = inputs or (tasks[0].get("description") if tasks else None)
        if not _UNNAMED.fullmatch(name := span.name.removesuffix(".kickoff")):
            facts.setdefault("agent", name)
    elif "agent" in as_dict(given) and given.keys() <= _CONFIGURATION:
        facts["input"] = text(facts.get("crewai.task"))
    result = as_dict(parse_embedded_json(facts.get("output")))
    if "raw" in result:
        facts["output"] = result["raw"]


CONVENTION = Convention(
    names={
        "crewai.tasks": ["crew_tasks"],
        "crewai.task": ["formatted_description", "task_name"],
        "crewai.id": ["crew_key", "task_key"],
    },
    ignored=("crew_agents", "crew_inputs"),
    markers=("crewai.tasks", "crewai.id"),
    refine=_refine,
)
