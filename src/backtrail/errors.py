"""Defines the errors that users see. Each message names the cause and the cure."""

from collections.abc import Iterator
from contextlib import contextmanager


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


class Overloaded(StoreUnavailable):
    """The server has more to store or show than it can handle just now."""


def is_from_signal(error: BaseException) -> bool:
    """Tell whether a signal handler raised this error, such as an agent's timeout.

    A handler runs in the middle of any code, ours included. We know it by its argument: the frame it stopped.
    """
    entry = error.__traceback__
    while entry and entry.tb_next:
        interrupted, entry = entry.tb_frame, entry.tb_next
        for value in list(entry.tb_frame.f_locals.values()):
            if value is interrupted or (type(value) is tuple and value and value[-1] is interrupted):
                return True
    return False


def raise_if_from_signal(error: BaseException) -> None:
    if is_from_signal(error):
        raise error


@contextmanager
def suppress_own(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress these errors, unless a signal handler raised them. `TimeoutError` is an `OSError`."""
    try:
        yield
    except kinds as error:
        raise_if_from_signal(error)
