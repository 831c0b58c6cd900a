"""Registers operations. An operation is a function of a workspace, and can also be called on a server."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeVar, cast

from backtrail.workspace import Workspace

Role = Literal["writer", "reader", "auditor", "admin"]
P = ParamSpec("P")
R = TypeVar("R")


class Operation(NamedTuple):
    function: Callable[..., Any]
    roles: tuple[Role, ...]  # any one of them may call it
    changes: bool  # it writes, as triage does


OPERATIONS: dict[str, Operation] = {}


def operation(
    *roles: Role, changes: bool = False
) -> Callable[[Callable[Concatenate[Workspace, P], R]], Callable[Concatenate[Workspace, P], R]]:
    """Register an operation, by default for readers. It needs a unique name, and types that msgspec knows."""

    def register(function: Callable[Concatenate[Workspace, P], R]) -> Callable[Concatenate[Workspace, P], R]:
        OPERATIONS[function.__name__] = Operation(function, roles or ("reader",), changes)

        @wraps(function)
        def call(workspace: Workspace, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if not workspace.settings.url:
                return function(workspace, *args, **kwargs)
            from backtrail.api.remote import call_server

            return cast(R, call_server(workspace, function, args, kwargs))

        return call

    return register
