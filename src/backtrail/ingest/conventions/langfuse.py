"""Reads the attributes of Langfuse's SDKs. Its export files are converted to the same attributes."""

from backtrail.ingest.conventions.attributes import Convention, SpanAttributes, note_purpose, present, text
from backtrail.ingest.conventions.vercel import kind_of_operation
from backtrail.ingest.span_data import OtelSpanData
from backtrail.llm.messages import parse_embedded_json
from backtrail.llm.usage import amount, count
from backtrail.trace.values import as_dict

_KINDS = {"generation": "model", "tool": "tool", "agent": "run"}


def _refine(facts: SpanAttributes, span: OtelSpanData) -> None:
    kind = _KINDS.get((text(facts["langfuse.type"]) or "").lower())
    note_purpose(facts, facts["langfuse.type"])
    if span.name.startswith("ai."):
        kind = kind_of_operation(span.name)  # Langfuse calls the AI SDK's whole loop a generation too
    found = present(
        kind=kind,
        cost=amount(as_dict(parse_embedded_json(facts.get("langfuse.cost"))).get("total")) or None,
        request=parse_embedded_json(facts.get("langfuse.parameters")),
        **_usage(as_dict(parse_embedded_json(facts.get("langfuse.usage")))),
    )
    for fact, value in found.items():
        facts.setdefault(fact, value)


def _usage(details: SpanAttributes) -> dict[str, int]:
    """Add up Langfuse's kinds of usage, which do not overlap: `input` leaves out `input_cached_tokens`."""
    usage: dict[str, int] = {}
    for name, value in details.items():
        totals = []
        if "input" in name or name.startswith("prompt"):
            totals.append("tokens_in")
            if "cache" in name:
                totals.append("tokens_cache_write" if "creat" in name or "write" in name else "tokens_cached")
        elif "output" in name or name.startswith("completion"):
            totals.append("tokens_out")
        if (tokens := count(value)) is not None:
            usage |= {total: usage.get(total, 0) + tokens for total in totals}
    return usage


CONVENTION = Convention(
    names={
        "langfuse.type": ["langfuse.observation.type"],
        "langfuse.usage": ["langfuse.observation.usage_details"],
        "langfuse.cost": ["langfuse.observation.cost_details"],
        "langfuse.parameters": ["langfuse.observation.model.parameters"],
        "input": ["langfuse.observation.input", "langfuse.trace.input"],
        "output": ["langfuse.observation.output", "langfuse.trace.output"],
        "model": ["langfuse.observation.model.name"],
        "prompt": ["langfuse.observation.prompt.name"],
        "prompt_version": ["langfuse.observation.prompt.version"],
        "agent": ["langfuse.trace.name"],
        "user": ["langfuse.user.id"],
        "session": ["langfuse.session.id"],
        "env": ["langfuse.environment"],
        "version": ["langfuse.release"],
    },
    ignored=("langfuse.internal.",),
    markers=("langfuse.type",),
    refine=_refine,
)
