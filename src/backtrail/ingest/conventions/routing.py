"""Applies all conventions to a span's attributes in one pass, since spans often mix them."""

from functools import lru_cache

from backtrail.ingest.conventions import (
    adk,
    crewai,
    genai,
    genai_events,
    general,
    langfuse,
    native,
    openinference,
    openllmetry,
    vercel,
)
from backtrail.ingest.conventions.attributes import SpanAttributes
from backtrail.ingest.span_data import Attributes, OtelSpanData

# In the order that they refine a span: the first to state a fact wins, except that `own` overrides.
_MODULES = (genai_events, openinference, crewai, vercel, openllmetry, adk, langfuse, genai, general, native)
_CONVENTIONS = [module.CONVENTION for module in _MODULES]
_NAMES = {name: fact for known in _CONVENTIONS for fact, names in known.names.items() for name in names}
_FAMILIES = [family for known in _CONVENTIONS for family in known.families.items()]
_IGNORED = tuple(prefix for known in _CONVENTIONS for prefix in known.ignored)
_REFINERS = [(frozenset(known.markers), known.refine) for known in _CONVENTIONS if known.refine]
_LONGEST_NAME = 256


def read_attributes(span: OtelSpanData) -> SpanAttributes:
    facts = stated(span.attributes)
    if span.events:
        facts.setdefault("events", None)
        for name, attributes in span.events:
            if name in genai_events.ATTRIBUTE_EVENTS:
                facts = stated(attributes) | facts
    stated_facts = facts.keys()
    for markers, refine in _REFINERS:
        if not stated_facts.isdisjoint(markers):
            refine(facts, span)
    return facts


def stated(attributes: Attributes) -> SpanAttributes:
    """Translate attributes into facts, using only the conventions' tables."""
    facts: SpanAttributes = {}
    for name, value in attributes.items():
        if value is None:
            continue
        if fact := _NAMES.get(name):
            if fact not in facts:
                facts[fact] = value
        elif len(name) <= _LONGEST_NAME and (place := _place(name)):
            if place[0] in facts:
                facts[place[0]][place[1]] = value
            else:
                facts[place[0]] = {place[1]: value}
    return facts


@lru_cache(maxsize=8192)
def _place(name: str) -> tuple[str, str] | None:
    """Return the fact that collects this attribute, and its key there."""
    for prefix, fact in _FAMILIES:
        if name.startswith(prefix):
            return fact, name.removeprefix(prefix)
    return None if name.startswith(_IGNORED) else ("notes", name)
