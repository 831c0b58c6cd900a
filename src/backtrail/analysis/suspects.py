"""The spans most likely to have caused a run's trouble, each with its evidence."""

from collections.abc import Sequence

from msgspec import Struct

from backtrail.store.interface import Run, Store
from backtrail.trace.records import Span


class Suspect(Struct):
    span: str
    turn: int | None
    rule: str
    reason: str
    name: str = ""  # the span's
    cause: str = "model"  # what to propose in triage
    strong: bool = False  # shown even if nobody reported the run


def find_suspects(store: Store, run: Run, tree: Sequence[Span]) -> list[Suspect]:
    """Best first, one for a span."""
    return [
        Suspect(span.id, span.turn, "failed_call", f"{span.name} failed", span.name)
        for span in tree
        if run.summary.failed and span.status in ("error", "rejected")
    ]
