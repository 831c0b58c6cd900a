"""Turns the `limit` and `skip` of an operation into a part of a list."""

from backtrail.errors import BacktrailError


def page_of(listed: str, limit: int, skip: int) -> slice:
    """Return the part that was asked for. `listed` names the items, for the error message."""
    if min(limit, skip) < 0:
        raise BacktrailError(f"Neither `limit` nor `skip` can be negative. A limit of 0 lists all {listed}.")
    return slice(skip, skip + limit if limit else None)
