"""Defines the errors that users see. Each message names the cause and the cure."""


class BacktrailError(Exception):
    """The usage or the input is wrong. All other errors of Backtrail derive from this one."""


class NotFound(BacktrailError):
    """No run, span or entry has that name."""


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
