"""Reads whole values. A store hands them out sealed, and the caller's own key opens them."""

from typing import Any, Literal

from msgspec import Struct

from backtrail.api.audit import record
from backtrail.api.known_values import withholder
from backtrail.api.long_reads import make_room_for
from backtrail.api.registry import operation
from backtrail.api.runs import find_run, find_span
from backtrail.errors import Expired
from backtrail.processing.vault import VaultValues, open_values
from backtrail.render.outline import NOT_KEPT
from backtrail.retention.policy import describe_hours, why_gone
from backtrail.store.interface import Sealed
from backtrail.trace.records import Span
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace

Purpose = Literal["reveal", "a masked view", "replay", "eval"]


class SealedRun(Struct):
    entries: list[Sealed]
    spans: list[Span]  # those to reveal
    run: str


class Revealed(Struct):
    span: str
    kind: str
    name: str
    turn: int | None
    input: Any = None
    output: Any = None
    request: Any = None
    not_kept: dict[str, str] = {}  # which of those three is missing, and why


@operation(changes=True)
def sealed_values(workspace: Workspace, run: str, purpose: Purpose, span: str | None = None) -> SealedRun:
    """Return a run's sealed values, after recording that in the audit log."""
    found, retention = find_run(workspace, run), workspace.settings.retention
    run_id, name = found.summary.id, found.summary.name
    if not found.vault:
        reason = why_gone(found, retention) or (
            f"They are kept for {describe_hours(retention.vault_hours)}. `backtrail pin RUN` keeps them."
        )
        raise Expired(f"The whole values of {name} have expired. {reason}")
    make_room_for(found.summary)
    kind: Literal["reveal", "read"] = "read" if purpose in ("replay", "eval") else "reveal"
    spans = _chosen(build_tree(workspace.store.spans(run_id)), span) if kind == "reveal" else []
    record(workspace, kind, f"whole values, for {purpose}", run_id, spans[0].id if span and spans else None)
    return SealedRun(workspace.store.sealed(run_id), spans, run_id)


def whole_values(workspace: Workspace, run: str, purpose: Literal["replay", "eval"]) -> VaultValues:
    """Return snapshots by hash. Raises `Expired`, or `Denied` where the vault key is not here."""
    return unseal(workspace, sealed_values(workspace, run, purpose))


def reveal(workspace: Workspace, run: str, span: str | None = None) -> list[Revealed]:
    sealed = sealed_values(workspace, run, "reveal", span)
    values = unseal(workspace, sealed)
    return [_revealed(each, values) for each in sealed.spans]


def unseal(workspace: Workspace, sealed: SealedRun) -> VaultValues:
    return open_values(sealed.entries, workspace.reading_keys, withholder(workspace, sealed.run))


def _chosen(tree: list[Span], name: str | None) -> list[Span]:
    return [find_span(tree, name)] if name else [span for span in tree if span.input or span.output]


def _revealed(span: Span, values: VaultValues) -> Revealed:
    revealed = Revealed(span.id, span.kind, span.name, span.turn)
    for field, value in (("input", span.input), ("output", span.output), ("request", span.request)):
        if value and (handle := value.history or value.hash) and handle in values:
            setattr(revealed, field, values.decoded(handle))
        elif value:
            revealed.not_kept[field] = NOT_KEPT[value.not_kept or "source"]
    return revealed
