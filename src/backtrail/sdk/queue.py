"""Spans that wait for the writer, bounded in bytes."""

from collections import Counter, deque

from backtrail.sdk.history import LONG_BYTES, HistoryDelta, LastHistory
from backtrail.trace.raw import RawSpan, Snapshot
from backtrail.trace.records import Value

_SPAN_BYTES = 600  # a span without its values
_HEAD_CHARS = 1500  # the cut may split a personal value, so the pipeline drops the end after masking
_BATCH_BYTES = 1_000_000
_GROUPS = 2**16  # runs and sessions are remembered by group, which bounds their number


class SpanQueue:
    """Any thread may add; one takes. As it fills, whole values go first, then previews, then spans."""

    def __init__(self, capacity: int) -> None:
        self.losses: Counter[str] = Counter()
        self.spans: deque[tuple[RawSpan, int, LastHistory | None]] = deque()
        self._capacity = capacity
        self._soft_limit = capacity * 3 // 4
        self._tight = capacity * 7 // 8
        self._resent = HistoryDelta()
        self._unmaskable: set[int] = set()
        # Two counters, so that the adding and the taking threads never write the same one.
        self._added = 0
        self._taken = 0

    def add(self, span: RawSpan) -> bool:
        if self._unmaskable:
            self.screen(span)
        waiting, size, history = self._added - self._taken, _size(span), None
        if size > LONG_BYTES and waiting < self._soft_limit and (history := self._resent.shorten(span)):
            size = _size(span)
        if waiting + size > self._soft_limit:
            if waiting > self._capacity:
                self.losses["spans_queue_full"] += 1
                if span.confidential:
                    self._unmaskable |= _groups(span)
                return False
            if history:
                span.input, history = history.whole(), None
            self._drop_payloads(span, previews=waiting < self._tight)
            size = _size(span)
        self._added += size
        self.spans.append((span, size, history))
        return True

    def take(self) -> list[RawSpan]:
        """One batch, which ends with a run where it can: a run stored in one piece costs less."""
        batch: list[RawSpan] = []
        total = 0
        while self.spans and total < 2 * _BATCH_BYTES:
            span, size, history = self.spans.popleft()
            self._taken += size
            if history:
                span.input = history.whole()
                size = _size(span)
            batch.append(span)
            total += size
            if total > _BATCH_BYTES and span.parent is None:
                break
        if not self.spans:
            self._resent.forget()
        return batch

    def screen(self, span: RawSpan) -> RawSpan:
        """The text of a confidential call that was dropped is unknown, and may come back in any value."""
        if self._unmaskable and not self._unmaskable.isdisjoint(_groups(span)):
            self._drop_payloads(span, previews=False)
        return span

    def _drop_payloads(self, span: RawSpan, *, previews: bool) -> None:
        if span.confidential:  # its text must be known, or it would land readable when it comes back
            return
        for field in ("input", "output", "request"):
            value = getattr(span, field)
            if isinstance(value, list):  # a history, message by message
                value = b"[%b]" % b",".join(value)
            if isinstance(value, bytes) and (not previews or len(value) > _HEAD_CHARS):
                # A head is masked as plain text, where the keys that `mask` names are not looked for.
                head = _head(value) if previews and not span.mask else ""
                self.losses["values_queue_full" if head else "previews_queue_full"] += 1
                setattr(span, field, Value(head, len(value), None, not_kept="pressure"))


def _head(value: Snapshot) -> str:
    return value[: 4 * _HEAD_CHARS].decode(errors="ignore").removeprefix('"')[:_HEAD_CHARS]


def _groups(span: RawSpan) -> set[int]:
    return {hash(name) % _GROUPS for name in (span.run, span.info and span.info.session) if name}


def _size(span: RawSpan) -> int:
    size = _SPAN_BYTES + len(span.error.message) if span.error else _SPAN_BYTES
    for value in (span.input, span.output, span.request, span.notes):
        if value is not None:
            size += len(value) if type(value) is bytes else _other_size(value)
    return size


def _other_size(value: object) -> int:
    return (
        len(value.preview) if isinstance(value, Value) else sum(map(len, value)) if type(value) is list else 0
    )
