"""Defines the exceptions that have a meaning in a trace, and describes any other for recording."""

from traceback import walk_tb

from backtrail.errors import raise_if_from_signal
from backtrail.trace.records import Brake, Failure


class Rejected(Exception):
    """Raised by a tool that refuses a call. It counts as a rejection, not as an error."""

    def __init__(self, reason: str = "", kind: str = "refused") -> None:
        super().__init__(reason)
        self.reason = reason
        self.kind = kind


class Braked(Exception):
    """Raised in place of a model or tool call once one of the run's limits is hit."""

    def __init__(self, brake: Brake, detail: str = "") -> None:
        super().__init__(brake, detail)
        self.brake = brake

    def __str__(self) -> str:
        return ": ".join(filter(None, self.args))


def describe(error: BaseException) -> Failure:
    places = (
        (frame.f_globals.get("__name__"), frame.f_code, line) for frame, line in walk_tb(error.__traceback__)
    )
    frames = [
        f"{module}:{code.co_name}:{line}"
        for module, code, line in places
        if not str(module).startswith(("backtrail.sdk.", "backtrail.integrations."))
    ]
    return Failure(type(error).__name__, _message_of(error), frames)


def messages_behind(error: BaseException) -> list[str]:
    """Return the messages that a traceback of this error shows beside its own."""
    found, waiting = {id(error): error}, [error]
    while waiting:
        last = waiting.pop()
        grouped = last.exceptions if isinstance(last, BaseExceptionGroup) else ()
        for other in (last.__cause__, last.__context__, *grouped):
            if other is not None and id(other) not in found:
                found[id(other)] = other
                waiting.append(other)
    return [_message_of(other) for other in found.values() if other is not error]


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except (Exception, SystemExit) as own_error:
        raise_if_from_signal(own_error)
        return ""
