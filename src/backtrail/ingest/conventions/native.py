"""Reads `backtrail.*` attributes, which let an agent in any language state what no convention covers."""

from typing import get_args

from backtrail.ingest.conventions.attributes import Convention, SpanAttributes, text
from backtrail.ingest.span_data import OtelSpanData
from backtrail.trace.records import Brake, Effect, Kind, Purpose, Trigger

EXPORTED = "backtrail.span"  # a whole masked span, as `export` writes it

_FACTS = {
    **{name: name for name in ("kind", "agent", "trigger", "user", "session", "env", "version")},
    **{name: name for name in ("effect", "brake", "retries", "cost", "input", "output", "prompt")},
    **{name: name for name in ("rejection", "idempotency_key", "confidential", "purpose")},
    "rejection.kind": "rejection",
    "rejection.reason": "rejection_reason",
    "prompt.name": "prompt",
    "prompt.version": "prompt_version",
    "tool.version": "version",
    "step.version": "version",
}
_CHOICES = {"kind": Kind, "trigger": Trigger, "effect": Effect, "brake": Brake, "purpose": Purpose}


def _refine(facts: SpanAttributes, span: OtelSpanData) -> None:
    """Apply them over all other conventions. A misspelt one becomes a note, where its author sees it."""
    for name, value in facts["own"].items():
        if name in _CHOICES:
            value = (text(value) or "").strip().lower()
        if name in _FACTS and (name not in _CHOICES or value in get_args(_CHOICES[name])):
            facts[_FACTS[name]] = value
        elif text(value):
            facts.setdefault("notes", {})[f"backtrail.{name}"] = f"not understood: {value}"


CONVENTION = Convention(
    names={},
    families={"backtrail.tags.": "tags", "backtrail.tag.": "tags", "backtrail.": "own"},
    markers=("own",),
    refine=_refine,
)
