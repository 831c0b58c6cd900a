"""A question is a function of a workspace. Registered here, it can also be asked of a server."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeVar, cast

from backtrail.workspace import Workspace

Role = Literal["writer", "reader", "auditor", "admin"]
P = ParamSpec("P")
R = TypeVar("R")


class Operation(NamedTuple):
    answer: Callable[..., Any]
    roles: tuple[Role, ...]  # any one of them may ask
    changes: bool  # it writes, as triage does


OPERATIONS: dict[str, Operation] = {}


def operation(
    *roles: Role, changes: bool = False
) -> Callable[[Callable[Concatenate[Workspace, P], R]], Callable[Concatenate[Workspace, P], R]]:
    """For readers, unless roles are given. Its name must be unique, and msgspec must know its types."""

    def register(answer: Callable[Concatenate[Workspace, P], R]) -> Callable[Concatenate[Workspace, P], R]:
        OPERATIONS[answer.__name__] = Operation(answer, roles or ("reader",), changes)

        @wraps(answer)
        def ask(workspace: Workspace, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if not workspace.settings.url:
                return answer(workspace, *args, **kwargs)
            from backtrail.api.remote import ask_server

            return cast(R, ask_server(workspace, answer, args, kwargs))

        return ask

    return register
