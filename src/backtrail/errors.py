"""Errors meant for a person. Each message names the cause and the cure."""


class BacktrailError(Exception):
    """Bad usage or input."""


class NotFound(BacktrailError):
    """No run, span or entry answers to that name."""


class Expired(BacktrailError):
    """The data existed, and is no longer kept."""


class Denied(BacktrailError):
    """A token, a role or a key is missing."""


class Conflict(BacktrailError):
    """Someone else changed the same thing in the meantime."""


class TooLarge(BacktrailError):
    """Input is past a stated limit."""


class StoreUnavailable(BacktrailError):
    """The store is busy, full, damaged or out of reach. The same write may succeed later."""
