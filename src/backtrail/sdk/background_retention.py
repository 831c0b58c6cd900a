"""Ageing where no server runs: short slices on the writer's thread, between its batches."""

import time
from collections.abc import Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

from backtrail.errors import StoreUnavailable
from backtrail.retention.policy import AGENT_INTERVAL, ageing
from backtrail.workspace import Workspace

_LOOK_EVERY_S = 300
_WORK_S = 0.03  # so that even a script that ends at once does some, and its exit is not felt to wait
_SLICE_RUNS = 250


class _RetentionJob:
    def __init__(self) -> None:
        self.next_look = 0.0
        self.slices: Iterator[object] | None = None


_chores: WeakKeyDictionary[Workspace, _RetentionJob] = WeakKeyDictionary()


def run_retention_slice(workspace: Workspace) -> None:
    if workspace.settings.url:
        return
    chore, started = _chores.setdefault(workspace, _RetentionJob()), time.monotonic()
    # Taken out while it runs: neither an error nor a fork may leave a half-run generator behind.
    slices, chore.slices = chore.slices, None
    if slices is None:
        if started < chore.next_look:
            return
        chore.next_look = started + _LOOK_EVERY_S
        slices = ageing(workspace.store, workspace.settings.retention, AGENT_INTERVAL, _SLICE_RUNS)
    with suppress(StoreUnavailable):  # the work stays due, and the writer reports a store that stays so
        for _ in slices:
            if time.monotonic() - started > _WORK_S:
                chore.slices = slices
                return
