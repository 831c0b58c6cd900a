"""Imports the agent's function, and calls it with a recorded input."""

import inspect
import pkgutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any

from backtrail.errors import BacktrailError
from backtrail.replay.deserialize import annotation, deserialize
from backtrail.trace.values import decode


def import_app(app: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(app)
    except BacktrailError:
        raise
    except (Exception, SystemExit) as error:
        raise BacktrailError(
            f"Cannot import {app}: {type(error).__name__}: {error}. "
            "Name the agent as MODULE:FUNCTION, importable from the working folder."
        ) from error
    if not callable(function):
        raise BacktrailError(f"{app} is not a function. Name the agent as MODULE:FUNCTION.")
    return function  # type: ignore[no-any-return]


class AgentCall:
    """The agent's function with a recorded input.

    A decorated run records its arguments by name. A `with` block records whatever it was given.
    """

    def __init__(
        self, function: Callable[..., Any], recorded: bytes | None, note: Callable[[str], None]
    ) -> None:
        signature, given = inspect.signature(function), decode(recorded or b"{}")
        bound = _by_name(signature, given)
        if bound is None and recorded:
            bound = _bound(signature, given) if signature.parameters else signature.bind()
        if bound is None:
            had = ", ".join(given) if type(given) is dict else type(given).__name__
            raise BacktrailError(
                f"The run's input ({had or 'none'}) does not fit the function's parameters "
                f"({', '.join(signature.parameters)}). Name the function that carries @backtrail.run, or set "
                "`run.input` to its arguments by name. For a method, name it on an instance: "
                "MODULE:agent.run."
            )
        self.function, self.recorded, self.note = function, bound, note

    def __call__(self, injected: Mapping[str, Any] = {}) -> Any:
        """Call it with the input as its annotated types, and with `injected` in place of a part of it."""
        bound = self.recorded
        for name, value in bound.arguments.items():
            parameter = bound.signature.parameters[name]
            if name in injected or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            try:
                bound.arguments[name] = deserialize(value, annotation(self.function, name))
            except ValueError as kind:
                self.note(f"The input {name} does not convert to {kind}, and came as plain JSON.")
        bound.arguments.update(injected)
        return self.function(*bound.args, **bound.kwargs)


def _by_name(signature: inspect.Signature, given: Any) -> inspect.BoundArguments | None:
    if type(given) is not dict:
        return None
    named, args = dict(given), []
    for parameter in signature.parameters.values():
        if parameter.kind < parameter.KEYWORD_ONLY and parameter.name in named:
            value = named.pop(parameter.name)
            args += value if parameter.kind == parameter.VAR_POSITIONAL and type(value) is list else [value]
        else:
            break
    return _bound(signature, *args, **named)


def _bound(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments | None:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        return None


def run_to_completion(agent: Callable[[], Any], is_busy: Callable[[], bool]) -> Any:
    """Call the agent and return its whole answer, whether it is plain, async or streamed.

    Its event loop goes on for as long as `is_busy` says, for the tasks that it has left behind.
    """
    result = agent()
    if isinstance(result, Awaitable | AsyncIterator) or hasattr(result, "body_iterator"):
        import asyncio

        async def answer_and_wait(pending: Any) -> Any:
            answer = await awaited(pending)
            while is_busy():
                await asyncio.sleep(0.01)
            return answer

        result = asyncio.run(answer_and_wait(result))
    return list(result) if isinstance(result, Iterator) else result


async def awaited(result: Any) -> Any:
    if isinstance(result, Awaitable):
        result = await result
    result = getattr(result, "body_iterator", result)  # of Starlette's streaming response
    return [item async for item in result] if isinstance(result, AsyncIterator) else result
