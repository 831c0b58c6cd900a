"""Defines a value that has been decoded, hashed and scanned."""

from collections.abc import Callable, Sequence
from typing import Any

from backtrail.llm.messages import Message, read_message
from backtrail.privacy.scan import Scan
from backtrail.trace.raw import Snapshot


class ParsedValue:
    """A value, or one message of a history."""

    __slots__ = (
        "_message",
        "_scan",
        "hash",
        "keys",
        "scan_whole",
        "scans",
        "size",
        "snapshot",
        "too_large",
        "value",
        "weight",
    )

    def __init__(self, snapshot: Snapshot, keys: tuple[str, ...]) -> None:
        self.snapshot = snapshot
        self.keys = keys  # further keys to mask
        self.value: Any = None
        self.size = 0
        self.hash = b""
        self.scans: Sequence[Scan] = ()  # of the value or of its pieces; none where masking it failed
        self.scan_whole: Callable[[Snapshot, tuple[str, ...]], Scan] | None = None  # set if it is in pieces
        self.too_large = False  # for the vault; its scan then covers only its start
        # About how many bytes of memory it takes. An emoji makes each character of its text take four.
        self.weight = 1000 + len(snapshot) * (3 if snapshot.isascii() else 14 if b"\xf0" in snapshot else 6)
        self._scan: Scan | None = None
        self._message: Message | None = None

    @property
    def scan(self) -> Scan | None:
        """The scan of the whole value. One that was scanned in pieces seldom needs it."""
        if not self.scan_whole:
            return self.scans[0] if self.scans else None
        self._scan = self._scan or self.scan_whole(self.snapshot, self.keys)
        return self._scan

    @property
    def message(self) -> Message:
        if self._message is None:
            self._message = read_message(self.value)
        return self._message
