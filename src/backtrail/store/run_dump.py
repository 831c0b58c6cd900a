"""Defines the record in which a run moves from one store to another."""

from msgspec import Struct

from backtrail.store.interface import Detail, Sealed
from backtrail.trace.records import Span
from backtrail.trace.run_metrics import RunMetrics


class RunDump(Struct, kw_only=True):
    """Everything stored about one run. Its lists are sorted, so that two stores' copies compare equal."""

    id: str
    stored_at: int  # microseconds since 1970
    seen_at: int
    pinned: bool
    detail: Detail
    vault: bool
    process: str
    metrics: RunMetrics | None
    spans: list[Span]
    mentions: list[str]
    sealed: list[Sealed]  # its own entries, without those that they build on

    def __post_init__(self) -> None:
        self.spans.sort(key=lambda span: span.id)
        self.mentions.sort()
        self.sealed.sort(key=lambda entry: entry.id)
