"""Explains which extra to install when an optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from backtrail.errors import BacktrailError


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into an error that names the extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise BacktrailError(
            f"This needs Backtrail's [{extra}] extra, and {error.name} is missing. "
            f"Install Backtrail again with it; in a checkout: pip install '.[{extra}]'"
        ) from error
