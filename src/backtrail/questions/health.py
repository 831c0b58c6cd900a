"""What a store holds, and what never reached it."""

from collections import Counter

from msgspec import Struct

from backtrail.questions.registry import question
from backtrail.store.interface import RunQuery, Usage
from backtrail.store.loss_notes import noted_losses
from backtrail.workspace import Workspace


class Holdings(Struct):
    usage: Usage
    losses: dict[str, int]
    missing_keys: list[str]
    last_run: str | None


@question()
def holdings(workspace: Workspace) -> Holdings:
    store = workspace.store
    losses = Counter(store.losses()) + noted_losses(workspace.settings.dir)
    last = store.runs(RunQuery(limit=1))
    needed = store.key_ids()
    missing = workspace.keys.missing(needed) if needed else []
    return Holdings(store.usage(), dict(losses), missing, last[0].summary.name if last else None)
