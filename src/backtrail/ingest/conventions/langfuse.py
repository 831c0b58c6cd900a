"""Reads the attributes of Langfuse's SDKs. Its export files are converted to the same attributes."""

import re

from backtrail.ingest.conventions.attributes import Convention, SpanAttributes, note_purpose, present, text
from backtrail.ingest.conventions.vercel import kind_of_operation
from backtrail.ingest.span_data import OtelSpanData
from backtrail.llm.messages import parse_embedded_json
from backtrail.llm.usage import amount, count, read_usage
from backtrail.trace.values import as_dict

_KINDS = {"generation": "model", "tool": "tool", "agent": "run"}
# How the names of Langfuse's kinds of usage say what they count.
_SIDES = {
    "input": re.compile("input|^prompt|^cached_modality"),
    "output": re.compile("output|^completion|^thoughts"),
}
_TOTALS = {"input": "tokens_in", "output": "tokens_out"}
_DETAILS = {
    "input": {
        "tokens_cached": re.compile("^(?!.*(creat|write|miss)).*cache"),
        "tokens_cache_write": re.compile("cache.*(creat|write)|ephemeral"),
        "cache_write_1h_tokens": re.compile("_1h"),
        "input_audio_tokens": re.compile("audio"),
    },
    "output": {
        "tokens_reasoning": re.compile("reasoning|thoughts"),
        "output_audio_tokens": re.compile("audio"),
    },
}
_TIER = re.compile("(?:in|out)put_(flex|priority)")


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


def _usage(details: SpanAttributes) -> SpanAttributes:
    """Add up Langfuse's kinds of usage, which do not overlap: `input` leaves out `input_cached_tokens`."""
    if details.keys().isdisjoint(_SIDES) and read_usage(details):
        return {"usage": details}  # the provider's own object, as the SDK's OpenAI wrapper sends it
    usage: SpanAttributes = {}
    known = set()
    for name, value in details.items():
        side = next((side for side, pattern in _SIDES.items() if pattern.search(name)), None)
        if side is None or (tokens := count(value)) is None:
            continue
        facts = [fact for fact, pattern in _DETAILS[side].items() if pattern.search(name)]
        if not facts and (name == side or side not in details):
            known.add(side)
        if tier := _TIER.match(name):
            usage["service_tier"] = tier[1]
        if not (tier and tier[1] == "priority"):  # LangChain's handler leaves these in the main count too
            facts.append(_TOTALS[side])
        usage |= {fact: usage.get(fact, 0) + tokens for fact in facts}
    for side in _SIDES.keys() - known:  # its details alone would be a partial sum
        for fact in (_TOTALS[side], *_DETAILS[side]):
            usage.pop(fact, None)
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
