"""Holds spans from their end until the worker has stored them, within a bound in bytes."""

import math
from collections import Counter, deque
from typing import Literal

from msgspec import Struct

from backtrail.shedding import what_to_drop
from backtrail.trace.raw import RawSpan, Snapshot
from backtrail.trace.records import Feedback, RunInfo, Value
from backtrail.worker.chats import ChatSender, ChatTable, ChatUpdate, SnapshotList
from backtrail.worker.protocol import HEADER, Frame, count_losses, encode_frame, is_related, message

SPAN_BYTES = 400  # a span without its values
_FRAME_BYTES = 16 * 2**20
_HEAD_CHARS = 1500  # the cut may split a personal value, so the pipeline drops the end after masking
_GROUPS = 2**16  # runs and sessions are remembered by group, which bounds their number

confidential_tools: list[str] = []
"""The names of all confidential tools, whose arguments the worker looks for in each model's reply."""


class QueuedFrame(Struct):
    number: int
    message: bytes
    runs: dict[str, RunInfo | None]
    chats: list[ChatUpdate] = []
    sent_with_intent: frozenset[str] = frozenset()  # runs whose spans in here the worker has learnt from

    @property
    def body(self) -> bytes:
        return self.message[HEADER.size :]


class SpanQueue:
    """Any thread may append to `pending` and `feedback`. All else is for one thread at a time."""

    def __init__(self, capacity: int) -> None:
        self.pending: list[RawSpan] = []
        self.pending_bytes = 0  # roughly, as threads add to it without a lock
        self.frame_bytes = min(_FRAME_BYTES, capacity // 16)  # from which pending spans should become a frame
        self.feedback: list[Feedback] = []
        self.frames: deque[QueuedFrame] = deque()  # not yet acknowledged
        self.unsent: deque[QueuedFrame] = deque()  # the newest of those
        self.bytes = 0
        self.last_number = 0
        self.losses: Counter[str] = Counter()  # not yet in any frame
        self.spans_lost = 0
        self._capacity = capacity
        self._unmaskable: set[int] = set()
        self._chat_sender = ChatSender()
        self._acknowledged_chats = ChatTable()  # which the frames that are not acknowledged continue

    def make_frame(self, still_open: list[RawSpan]) -> None:
        """Encode all that is pending, behind these copies of open spans."""
        ended, reports = self.pending.copy(), self.feedback.copy()
        size, self.pending_bytes = self.pending_bytes, 0
        spans, kept_reports = still_open + ended, reports
        if self._unmaskable or 2 * (self.bytes + size) > self._capacity:
            spans = self._shed(spans)
            if reports and self.bytes > self._capacity:
                self.losses["feedback_queue_full"] += len(reports)
                kept_reports = []
        if spans or kept_reports:
            self._append(spans, kept_reports)
        del self.pending[: len(ended)], self.feedback[: len(reports)]

    def report_losses(self) -> None:
        if self.losses:
            self._append([], [])

    def acknowledge(self, number: int) -> bool:
        """Let go of the frames up to this number, and return whether there were any."""
        frames, before = self.frames, len(self.frames)
        while frames and frames[0].number <= number:
            self._remove_oldest()
        return len(frames) < before

    def rewind(self) -> None:
        """Mark all that is not acknowledged to be sent again."""
        self.unsent = self.frames.copy()
        self._chat_sender.forget_all()  # an interruption may have left it ahead of the frames
        if chats := [ChatUpdate(key, 0, messages) for key, messages in self._acknowledged_chats.items()]:
            number = self.frames[0].number - 1 if self.frames else self.last_number
            self.unsent.appendleft(
                QueuedFrame(number, message(encode_frame(Frame([], {}, chats)), number), {})
            )
        for frame in self.frames:
            frame.sent_with_intent = frozenset()

    def oldest_number(self) -> float:
        """Return the number of the oldest frame that is not acknowledged. Any thread may ask."""
        try:
            return self.frames[0].number
        except IndexError:
            return math.inf

    def drop_oldest(self) -> None:
        frame = self._remove_oldest()
        self.rewind()
        lost = count_losses(frame.body, "spans_unrecordable")
        self.losses += lost
        self.spans_lost += lost["spans_unrecordable"]

    def unsent_losses(self) -> Counter[str]:
        """Count what is lost if this process ends now. The worker counts what it has received."""
        lost = (count_losses(frame.body, "spans_store_unavailable") for frame in self.unsent)
        return sum(lost, self.losses.copy())

    def for_intent(self, run: str, session: str | None) -> list[tuple[QueuedFrame, set[str]]]:
        """Return the frames, with their runs, that belong to this run or session and no intent has taken."""
        found = []
        for frame in self.frames.copy():
            related = {other for other, info in frame.runs.items() if is_related(other, info, run, session)}
            if not related <= frame.sent_with_intent:
                found.append((frame, related))
        return found

    def withhold_after(self, span: RawSpan) -> None:
        """Keep no values of this span's run and session from now on.

        The worker will not know all of its confidential text, which may come back in any later value.
        """
        self._unmaskable |= _groups(span)

    def withholds(self, span: RawSpan) -> bool:
        return bool(self._unmaskable) and not self._unmaskable.isdisjoint(_groups(span))

    def _remove_oldest(self) -> QueuedFrame:
        frame = self.frames[0]
        for update in frame.chats:
            self._acknowledged_chats.apply(update)
        self.frames.popleft()
        self.bytes -= len(frame.message)
        return frame

    def _append(self, spans: list[RawSpan], reports: list[Feedback]) -> None:
        runs = {span.run: span.info for span in spans}
        chats = self._chat_sender.take_histories(spans)
        body = encode_frame(Frame(spans, {}, chats, confidential_tools, reports, {**self.losses}))
        self.last_number += 1
        frame = QueuedFrame(self.last_number, message(body, self.last_number), runs, chats)
        self.frames.append(frame)
        self.unsent.append(frame)
        self.bytes += len(frame.message)
        if self.losses:
            self.losses.clear()

    def _shed(self, spans: list[RawSpan]) -> list[RawSpan]:
        kept, used = [], self.bytes
        for span in spans:
            if self.withholds(span):
                self._drop_values(span, previews=False, why="unread_confidential_text")
            drop = what_to_drop(used / self._capacity)
            if drop == "spans":
                self._drop_span(span)
                continue
            if drop or what_to_drop((used + _size(span)) / self._capacity):
                self._drop_values(span, previews=drop != "previews")
            used += _size(span)
            kept.append(span)
        return kept

    def _drop_span(self, span: RawSpan) -> None:
        if span.confidential:
            self.withhold_after(span)
        if span.status != "open":
            self.losses["spans_queue_full"] += 1
            self.spans_lost += 1
            if span.info:
                span.info.lost += 1

    def _drop_values(self, span: RawSpan, *, previews: bool, why: str = "queue_full") -> None:
        if span.confidential:  # its text must be known, or it would be stored readable when it comes back
            return
        not_kept: Literal["pressure", "confidential"] = "pressure" if why == "queue_full" else "confidential"
        for field in ("input", "output", "request"):
            value = getattr(span, field)
            if isinstance(value, list):  # a history, message by message
                value = b"[%b]" % b",".join(value)
            if isinstance(value, bytes) and (not previews or len(value) > _HEAD_CHARS):
                # A head is masked as plain text, where the keys that `mask` names are not looked for.
                head = _head(value) if previews and not span.mask else ""
                self.losses[f"values_{why}" if head else f"previews_{why}"] += 1
                setattr(span, field, Value(head, len(value), None, not_kept=not_kept))


def _head(value: Snapshot) -> str:
    return value[: 4 * _HEAD_CHARS].decode(errors="ignore").removeprefix('"')[:_HEAD_CHARS]


def _groups(span: RawSpan) -> set[int]:
    return {hash(name) % _GROUPS for name in (span.run, span.info and span.info.session) if name}


def _size(span: RawSpan) -> int:
    values = (
        span.input,
        span.output,
        span.request,
        span.notes,
        span.error and span.error.message,
        *span.unstored,
    )
    return SPAN_BYTES + sum(map(value_size, values))


def value_size(value: object) -> int:
    if isinstance(value, bytes | str):
        return len(value)
    if isinstance(value, list):
        return value.size if isinstance(value, SnapshotList) else sum(map(len, value))
    return len(value.preview) if isinstance(value, Value) else 0
