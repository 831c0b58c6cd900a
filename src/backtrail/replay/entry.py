"""Imports the agent's function, and calls it with a recorded input."""

import inspect
import pkgutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from functools import partial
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


def with_input(
    function: Callable[..., Any], recorded: bytes | None, note: Callable[[str], None]
) -> Callable[[], Any]:
    """Bind the recorded input to the function.

    A decorated run records its arguments by name. A `with` block records whatever it was given.
    """
    signature, given = inspect.signature(function), decode(recorded or b"{}")
    bound = _by_name(signature, given)
    if bound is None and recorded:
        bound = _bound(signature, given) if signature.parameters else signature.bind()
    if bound is None:
        had = ", ".join(given) if type(given) is dict else type(given).__name__
        raise BacktrailError(
            f"The run's input ({had or 'none'}) does not fit the function's parameters "
            f"({', '.join(signature.parameters)}). Name the function that carries @backtrail.run, or set "
            "`run.input` to its arguments by name. For a method, name it on an instance: MODULE:agent.run."
        )
    for name, value in bound.arguments.items():
        if signature.parameters[name].kind in (
            inspect.Parameter.VAR_POSITIONAL,
            inspect.Parameter.VAR_KEYWORD,
        ):
            continue
        try:
            bound.arguments[name] = deserialize(value, annotation(function, name))
        except ValueError as kind:
            note(f"The input {name} does not convert to {kind}, and came as plain JSON.")
    return partial(function, *bound.args, **bound.kwargs)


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


def run_to_completion(agent: Callable[[], Any]) -> Any:
    """Call the agent and return its whole answer, whether it is plain, async or streamed."""
    result = agent()
    if isinstance(result, Awaitable | AsyncIterator) or hasattr(result, "body_iterator"):
        import asyncio

        result = asyncio.run(_awaited(result))
    return list(result) if isinstance(result, Iterator) else result


async def _awaited(result: Any) -> Any:
    if isinstance(result, Awaitable):
        result = await result
    result = getattr(result, "body_iterator", result)  # of Starlette's streaming response
    return [item async for item in result] if isinstance(result, AsyncIterator) else result


def application_of(function: Callable[..., Any]) -> Any:
    """Return the FastAPI or Starlette application in the function's module, or None."""
    starlette = sys.modules.get("starlette.applications")
    names = getattr(inspect.unwrap(function), "__globals__", {})
    found = (each for each in names.values() if starlette and issubclass(type(each), starlette.Starlette))
    return next(found, None)


async def run_in_application(application: Any, agent: Callable[[], Any], note: Callable[[str], None]) -> Any:
    """Call the agent within the application's lifespan, where its graph or MCP client is often made."""
    import asyncio

    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(application.router.lifespan_context(application))
        except Exception as error:  # the agent may need none of it
            note(f"The application's start-up code raised {type(error).__name__}, and the replay went on.")
        result = await _awaited(await asyncio.to_thread(agent))  # a plain function may start its own loop
        return await asyncio.to_thread(lambda: list(result)) if isinstance(result, Iterator) else result
