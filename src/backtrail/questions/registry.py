"""A question is a function of a workspace. Registered here, it can also be asked of a server."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, Literal, NamedTuple, ParamSpec, TypeVar, cast

from backtrail.workspace import Workspace

Role = Literal["writer", "reader", "auditor", "admin"]
P = ParamSpec("P")
R = TypeVar("R")


class Question(NamedTuple):
    answer: Callable[..., Any]
    role: Role
    changes: bool  # it writes, as triage does


QUESTIONS: dict[str, Question] = {}


def question(
    role: Role = "reader", *, changes: bool = False
) -> Callable[[Callable[Concatenate[Workspace, P], R]], Callable[Concatenate[Workspace, P], R]]:
    """Its name must be unique, and its parameters and result of types that msgspec converts."""

    def register(answer: Callable[Concatenate[Workspace, P], R]) -> Callable[Concatenate[Workspace, P], R]:
        QUESTIONS[answer.__name__] = Question(answer, role, changes)

        @wraps(answer)
        def ask(workspace: Workspace, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if not workspace.settings.url:
                return answer(workspace, *args, **kwargs)
            from backtrail.questions.remote import ask_server

            return cast(R, ask_server(workspace, answer, args, kwargs))

        return ask

    return register
