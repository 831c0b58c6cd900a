"""Keeps the SDK's own errors from reaching the agent."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from backtrail.errors import raise_if_from_signal
from backtrail.log import warn_of_error

P = ParamSpec("P")


def _warn_of_own_error(error: Exception) -> None:
    raise_if_from_signal(error)
    warn_of_error(error)


on_error: Callable[[Exception], None] = _warn_of_own_error
"""The test suite replaces this, so that it sees what production suppresses."""


def suppress_internal_errors(function: Callable[P, None]) -> Callable[P, None]:
    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except Exception as error:
            on_error(error)

    return guarded
