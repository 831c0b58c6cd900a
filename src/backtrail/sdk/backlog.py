"""Spans that wait for the writer, bounded in bytes."""

from collections import Counter, deque

from backtrail.trace.raw import RawSpan, Snapshot
from backtrail.trace.records import Value

_SPAN_BYTES = 600  # a span without its values
_HEAD_BYTES = 1500  # well past a preview's end, so that what the cut splits is not in it
_BATCH_BYTES = 1_000_000


class Backlog:
    """Any thread may add; one takes. As it fills, whole values go first, then previews, then spans."""

    def __init__(self, capacity: int) -> None:
        self.losses: Counter[str] = Counter()
        self.spans: deque[tuple[RawSpan, int]] = deque()
        self._capacity = capacity
        self._roomy = capacity * 3 // 4
        self._tight = capacity * 7 // 8
        # Two counters, so that the adding and the taking threads never write the same one.
        self._added = 0
        self._taken = 0

    def add(self, span: RawSpan) -> bool:
        size = _size(span)
        waiting = self._added - self._taken
        if waiting + size > self._roomy:
            if waiting > self._capacity:
                self.losses["spans_queue_full"] += 1
                return False
            self._lighten(span, previews=waiting < self._tight)
            size = _size(span)
        self._added += size
        self.spans.append((span, size))
        return True

    def take(self) -> list[RawSpan]:
        """One batch, which ends with a run where it can: a run stored in one piece costs less."""
        batch: list[RawSpan] = []
        total = 0
        while self.spans and total < 2 * _BATCH_BYTES:
            span, size = self.spans.popleft()
            batch.append(span)
            total += size
            if total > _BATCH_BYTES and span.parent is None:
                break
        self._taken += total
        return batch

    def _lighten(self, span: RawSpan, *, previews: bool) -> None:
        for field in ("input", "output", "request"):
            value = getattr(span, field)
            if isinstance(value, list):  # a history, message by message
                value = b"[%b]" % b",".join(value)
            if isinstance(value, bytes) and (not previews or len(value) > _HEAD_BYTES):
                self.losses["values_queue_full" if previews else "previews_queue_full"] += 1
                if span.confidential:
                    # Its text must still be known, or it would land readable when it comes back.
                    continue
                setattr(span, field, given_up(value, preview=previews))


def given_up(value: Snapshot, *, preview: bool) -> Value:
    head = value[:_HEAD_BYTES].decode(errors="ignore") if preview else ""
    # Whatever the cut split must go, and masking may shorten the text enough to bring it into view.
    return Value(
        head.removeprefix('"').rpartition(",")[0] or head[:-100], len(value), None, not_kept="pressure"
    )


def _size(span: RawSpan) -> int:
    size = _SPAN_BYTES
    for value in (span.input, span.output, span.request, span.notes):
        if value is not None:
            size += len(value) if type(value) is bytes else _other_size(value)
    return size


def _other_size(value: object) -> int:
    return (
        len(value.preview) if isinstance(value, Value) else sum(map(len, value)) if type(value) is list else 0
    )
