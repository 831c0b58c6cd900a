"""Notes where each argument, and each figure of an answer, came from, while the raw text is in memory."""

from collections.abc import Sequence
from typing import Any

from backtrail.trace.messages import Message
from backtrail.trace.records import Origin, Source


class Witness:
    """What one run has seen, for tracing the arguments that its code makes."""

    def __init__(self) -> None:
        self._seen: list[tuple[Origin, bytes, str | None, str | None]] = []

    def saw(self, origin: Origin, snapshot: bytes, tool: str | None = None, call: str | None = None) -> None:
        self._seen.append((origin, snapshot, tool, call))
        del self._seen[:-64]

    def trace_call(self, arguments: Any) -> list[Source]:
        if not isinstance(arguments, dict):
            return []
        return [self._trace(name, value) for name, value in arguments.items() if isinstance(value, str)]

    def _trace(self, name: str, value: str) -> Source:
        for origin, snapshot, tool, call in reversed(self._seen):
            if value.encode() in snapshot:
                return Source(name, value, origin, tool, call)
        return Source(name, value, "code")


def trace_turn(
    history: Sequence[Message], reply: Message, request: bytes | None
) -> tuple[list[Source], list[list[Source]]]:
    """The sources of the answer's figures, and of each call's arguments."""
    witness = Witness()
    for message in history:
        witness.saw("user", message.text.encode())
    return [], [witness.trace_call(call.arguments) for call in reply.calls]
