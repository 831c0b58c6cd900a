"""Reports what a store holds, and what never reached it."""

from collections import Counter

from msgspec import Struct

from backtrail.api.registry import operation
from backtrail.store.interface import DiskUsage
from backtrail.store.loss_files import noted_losses
from backtrail.store.query import RunQuery
from backtrail.workspace import Workspace


class StoreStats(Struct):
    usage: DiskUsage
    losses: dict[str, int]
    missing_keys: list[str]
    last_run: str | None


@operation()
def store_stats(workspace: Workspace) -> StoreStats:
    store = workspace.store
    losses = Counter(store.losses()) + noted_losses(workspace.settings.dir)
    last = store.runs(RunQuery(limit=1))
    needed = store.key_ids()
    missing = workspace.keys.missing(needed) if needed else []
    return StoreStats(store.usage(), dict(losses), missing, last[0].summary.name if last else None)
