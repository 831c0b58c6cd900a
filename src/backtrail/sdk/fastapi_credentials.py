"""Learns the keys, tokens and cookies that FastAPI reads from a request, whatever a handler calls them."""

import sys
from collections.abc import Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any

from backtrail.sdk import guard
from backtrail.sdk.span import ActiveSpan
from backtrail.settings import is_switched_off
from backtrail.trace.values import encode, printable

_SHORTEST = 12  # a shorter cookie is more likely a language or a theme
_of_request: ContextVar[tuple[str, ...]] = ContextVar("backtrail_credentials", default=())


def watch_requests() -> None:
    """Start to note each request's credentials, if FastAPI is loaded."""
    routing = sys.modules.get("fastapi.routing")
    solve = getattr(routing, "solve_dependencies", None)
    if solve is None or hasattr(solve, "_backtrail") or is_switched_off():
        return

    @wraps(solve)
    async def solve_and_note(*args: Any, **kwargs: Any) -> Any:
        solved = await solve(*args, **kwargs)
        _note(solved, kwargs)
        return solved

    vars(solve_and_note)["_backtrail"] = True
    vars(routing)["solve_dependencies"] = solve_and_note


def mark_credentials(active: ActiveSpan) -> None:
    """Mark those of the request's credentials that the run's arguments hold."""
    if (known := _of_request.get()) and isinstance(arguments := active.span.input, bytes):
        active.span.credentials = tuple(each for each in known if encode(each)[1:-1] in arguments)
        active.run.sensitive += active.span.credentials  # its calls may be stored before it is


@guard.suppress_internal_errors
def _note(solved: Any, given: dict[str, Any]) -> None:
    values = [each for key, each in solved.dependency_cache.items() if hasattr(key[0], "scheme_name")]
    values = [getattr(each, "credentials", None) or getattr(each, "password", each) for each in values]
    if any(each.cookie_params for each in _dependants(given["dependant"])):
        values += given["request"].cookies.values()
    _of_request.set(tuple(printable(each) for each in values if type(each) is str and len(each) >= _SHORTEST))


def _dependants(dependant: Any) -> Iterator[Any]:
    yield dependant
    for inner in dependant.dependencies:
        yield from _dependants(inner)
