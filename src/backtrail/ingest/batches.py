"""Writes received spans to the pipeline in batches, because masking takes many times a batch's size."""

from collections.abc import Iterator

from backtrail.processing.pipeline import Pipeline
from backtrail.trace.raw import RawSpan

BATCH_BYTES = 4 * 2**20
_SPAN_BYTES = 2000  # what a span counts for, apart from its values


def write_in_batches(pipeline: Pipeline, spans: list[RawSpan]) -> None:
    """Store the spans, and empty the list, so that each is freed once it is stored.

    A run that fits in a batch is never split, since masking learns from all of it.
    """
    runs: dict[str, list[RawSpan]] = {}
    for span in spans:
        runs.setdefault(span.run, []).append(span)
    spans.clear()
    batch: list[RawSpan] = []
    room = BATCH_BYTES
    for run in runs.values():
        parts = list(_parts(run))
        run.clear()
        for part, _ in parts[1:]:
            pipeline.learn(part)  # so that a name in a later part is masked in the first one too
        for part, size in parts:
            if batch and size > room:
                pipeline.write(batch)
                batch, room = [], BATCH_BYTES
            batch += part
            part.clear()
            room -= size
    if batch:
        pipeline.write(batch)


def span_size(span: RawSpan, counted: set[bytes]) -> int:
    """Return a span's size in bytes. Turns repeat their history, so `counted` holds the messages seen."""
    size = _SPAN_BYTES
    for value in (span.input, span.output, span.request):
        if type(value) is bytes:
            size += len(value)
        elif type(value) is list:
            new = set(value) - counted
            counted |= new
            size += 8 * len(value) + sum(map(len, new))
    return size


def _parts(run: list[RawSpan]) -> Iterator[tuple[list[RawSpan], int]]:
    """Split a run into parts of about one batch each, and yield each with its size."""
    part: list[RawSpan] = []
    size = 0
    counted: set[bytes] = set()
    for span in run:
        more = span_size(span, counted)
        if part and size + more > BATCH_BYTES:
            yield part, size
            part, size = [], 0
        part.append(span)
        size += more
    yield part, size
