"""Drops from a batch what a filling outbox has no room for."""

from collections import Counter

from msgspec.structs import replace

from backtrail.shedding import what_to_drop
from backtrail.store.interface import Batch
from backtrail.trace.records import Span, Value


def shed(batch: Batch, fill: float) -> tuple[Batch, Counter[str]]:
    """Return what is left of a batch, and the losses by reason. Feedback is small, and always stays."""
    if (drop := what_to_drop(fill)) is None:
        return batch, Counter()
    spans = sum(len(part.spans) for part in batch.runs)
    if drop == "spans":
        return replace(batch, runs=[], known=[each for each in batch.known if each.blob]), Counter(
            {"spans_outbox_full": spans}
        )
    previews = drop == "values"
    parts = [
        replace(part, spans=[_lighter(span, previews) for span in part.spans], sealed=[])
        for part in batch.runs
    ]
    return replace(batch, runs=parts), Counter(
        {"values_outbox_full" if previews else "previews_outbox_full": spans}
    )


def _lighter(span: Span, previews: bool) -> Span:
    def cut(value: Value | None) -> Value | None:
        return value and replace(
            value if previews else value.without_text(), not_kept=value.not_kept or "pressure"
        )

    return replace(
        span,
        input=cut(span.input),
        output=cut(span.output),
        request=cut(span.request),
        asks=span.asks and [replace(ask, input=cut(ask.input)) for ask in span.asks],
        replies=span.replies and [replace(reply, output=cut(reply.output)) for reply in span.replies],
    )
