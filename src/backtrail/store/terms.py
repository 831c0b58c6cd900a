"""The words by which a run is found."""

import re
from collections.abc import Iterable, Iterator

from backtrail.trace.records import Span

_BREAKS = re.compile(r"\\[nrt]|(?<=\d)T(?=\d\d:)")  # JSON's escapes, and the T within a timestamp
_COMPOUND = re.compile(r"[^\W_]+(?:[-_][^\W_]+)*")


def query_terms(text: str) -> set[str]:
    """`ZAM-9999` stays one term, so that it does not find a run with `ZAM-1` and `9999`."""
    return set(_COMPOUND.findall(_BREAKS.sub(" ", text).casefold()))


def run_terms(spans: Iterable[Span]) -> set[str]:
    """Compound words count whole and in parts, so `status` finds `order_status`."""
    whole = query_terms(" ".join({text for span in spans for text in _texts(span) if text}))
    return whole.union(" ".join(whole).replace("-", " ").replace("_", " ").split())


def _texts(span: Span) -> Iterator[str | None]:
    yield from (span.name, span.model, span.prompt, span.version)
    yield from (ask.name for ask in span.asks or ())
    values = (
        *(span.input, span.output),
        *(ask.input for ask in span.asks or ()),
        *(reply.output for reply in span.replies or ()),
    )
    yield from (value.preview for value in values if value)
    yield from (f"{key} {note}" for key, note in (span.notes or {}).items())
    if span.rejection:
        yield from (span.rejection.kind, span.rejection.reason)
    if span.error:
        yield from (span.error.type, span.error.message)
    if span.info:
        yield from (span.info.agent, span.info.user, span.info.session)
        yield from (f"{key} {tag}" for key, tag in span.info.tags.items())
