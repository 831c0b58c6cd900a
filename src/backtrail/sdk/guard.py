"""Where the SDK's own faults stop, short of the agent."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from backtrail.errors import BacktrailError

P = ParamSpec("P")

_warned = False


def warn(message: str) -> None:
    """Once a process: a broken disk must not flood the agent's log."""
    global _warned
    if not _warned:
        _warned = True
        import logging

        logging.getLogger("backtrail").warning(
            "Backtrail: %s `backtrail doctor` shows what was lost.", message
        )


def on_error(error: Exception) -> None:
    """The test suite replaces this, so that it sees what production swallows."""
    # Any other error's message may quote the agent's data.
    warn(
        str(error) if isinstance(error, BacktrailError) else f"recording failed with {type(error).__name__}."
    )


def suppress_internal_errors(function: Callable[P, None]) -> Callable[P, None]:
    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except Exception as error:
            on_error(error)

    return guarded
