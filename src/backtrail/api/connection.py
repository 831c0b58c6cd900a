"""Reads runs from scripts and notebooks."""

from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from backtrail.api import analysis, audit, conversations, problems, runs, vault, whole_values, why
from backtrail.log import warn_once
from backtrail.settings import load_settings
from backtrail.store.interface import RunGroup
from backtrail.trace.records import Summary
from backtrail.workspace import Workspace

P = ParamSpec("P")
R = TypeVar("R")


class _BoundOperation(Generic[P, R]):
    """Offers an operation as a method, with its types and its docstring."""

    def __init__(self, function: Callable[Concatenate[Workspace, P], R]) -> None:
        self._function = function

    def __get__(self, connection: "Connection", owner: type) -> Callable[P, R]:
        bound: Callable[P, R] = self._function.__get__(connection.workspace if connection else None, owner)
        return bound


class Connection:
    """Reads runs. Results are msgspec structs, which `msgspec.to_builtins` turns into plain data."""

    show = _BoundOperation(runs.show)
    conversation = _BoundOperation(conversations.conversation)
    whole_value = _BoundOperation(whole_values.whole_value)
    compare = _BoundOperation(analysis.compare)
    signals = _BoundOperation(analysis.signals)
    findings = _BoundOperation(analysis.findings)
    why = _BoundOperation(why.why)
    reveal = _BoundOperation(vault.reveal)
    audit = _BoundOperation(audit.audit_list)

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    @overload
    def runs(self, *, group_by: str, **filters: Any) -> list[RunGroup]: ...

    @overload
    def runs(self, *, group_by: None = None, **filters: Any) -> list[Summary]: ...

    def runs(self, *, group_by: str | None = None, **filters: Any) -> list[Summary] | list[RunGroup]:
        """List runs, or their groups. It takes the options of `backtrail runs`, and `limit=0` is all."""
        if group_by:
            return runs.run_groups(self.workspace, group_by=group_by, **filters)
        return [run.summary for run in runs.runs(self.workspace, **filters)]

    def problems(self, **filters: Any) -> list[problems.Problem]:
        """List the problems. It takes the options of `backtrail problems`."""
        if not problems.examine_new_runs(self.workspace):
            warn_once(problems.NOT_ALL_EXAMINED)
        return problems.problems(self.workspace, **filters)

    def close(self) -> None:
        self.workspace.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(**settings: Any) -> Connection:
    """Connect to the store or server that this process records to, unless settings say otherwise."""
    from backtrail.sdk.runtime import configured

    return Connection(Workspace(load_settings(configured() | settings)))
