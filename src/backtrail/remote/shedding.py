"""Decides what a filling outbox gives up: whole values first, then previews, and figures last."""

from collections import Counter

from msgspec.structs import replace

from backtrail.store.interface import Batch
from backtrail.trace.records import Span, Value

VALUES_GO_AT = 0.8  # shares of the cap
PREVIEWS_GO_AT = 0.9


def shed(batch: Batch, fill: float) -> tuple[Batch, Counter[str]]:
    """Return what is left of a batch, and the losses by reason. Feedback is small, and always stays."""
    if fill < VALUES_GO_AT:
        return batch, Counter()
    spans = sum(len(part.spans) for part in batch.runs)
    if fill >= 1:
        return replace(batch, runs=[], known=[each for each in batch.known if each.blob]), Counter(
            {"spans_outbox_full": spans}
        )
    previews = fill < PREVIEWS_GO_AT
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
            value, preview=value.preview if previews else "", not_kept=value.not_kept or "pressure"
        )

    return replace(
        span,
        input=cut(span.input),
        output=cut(span.output),
        request=cut(span.request),
        asks=span.asks and [replace(ask, input=cut(ask.input)) for ask in span.asks],
        replies=span.replies and [replace(reply, output=cut(reply.output)) for reply in span.replies],
    )
