"""The read API for scripts and notebooks."""

from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from backtrail.api import analysis, audit, runs, vault, why
from backtrail.settings import load_settings
from backtrail.trace.records import Summary
from backtrail.workspace import Workspace

P = ParamSpec("P")
R = TypeVar("R")


class _BoundOperation(Generic[P, R]):
    """A question as a method, with its types and its docstring."""

    def __init__(self, question: Callable[Concatenate[Workspace, P], R]) -> None:
        self._question = question

    def __get__(self, connection: "Connection", owner: type) -> Callable[P, R]:
        bound: Callable[P, R] = self._question.__get__(connection.workspace if connection else None, owner)
        return bound


class Connection:
    """Answers are msgspec structs: `msgspec.to_builtins` makes plain data of them."""

    show = _BoundOperation(runs.show)
    compare = _BoundOperation(analysis.compare)
    signals = _BoundOperation(analysis.signals)
    findings = _BoundOperation(analysis.findings)
    why = _BoundOperation(why.why)
    reveal = _BoundOperation(vault.reveal)
    audit = _BoundOperation(audit.audit_list)

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def runs(self, **filters: Any) -> list[Summary]:
        """Newest first. The filters are those of `backtrail runs`; `limit=0` is all."""
        return [run.summary for run in runs.runs(self.workspace, **filters)]

    def close(self) -> None:
        self.workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(**settings: Any) -> Connection:
    """Reads the store or server that this process records to, unless settings say otherwise."""
    from backtrail.sdk.runtime import configured

    return Connection(Workspace(load_settings(configured() | settings)))
