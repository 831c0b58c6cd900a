"""A chat sends its whole history each turn. While turns wait for the writer, each holds only what it adds."""

from collections import deque

from backtrail.trace.raw import RawSpan, Snapshot

LONG_BYTES = 16_000
_MOST_CHATS = 16


class LastHistory:
    """A list's snapshot: an earlier one, if any, and a list of what was added to it."""

    __slots__ = ("_parts",)

    def __init__(self, earlier: "LastHistory | None", added: Snapshot) -> None:
        self._parts = earlier, added  # one attribute, so that another thread sees both or neither change

    def whole(self) -> Snapshot:
        earlier, added = self._parts
        lists = [added]
        while earlier:
            earlier, added = earlier._parts
            lists.append(added)
        whole = added if len(lists) == 1 else b"[%b]" % b",".join(each[1:-1] for each in reversed(lists))
        self._parts = None, whole  # which lets go of the earlier ones
        return whole


class HistoryDelta:
    def __init__(self) -> None:
        self._latest: deque[tuple[Snapshot, LastHistory]] = deque(maxlen=_MOST_CHATS)

    def shorten(self, span: RawSpan) -> LastHistory | None:
        """Leaves in a model's input only the messages that are new, and gives the way back."""
        whole = span.input
        if span.kind != "model" or type(whole) is not bytes or not whole.startswith(b"["):
            return None
        earlier, added = None, whole
        for before, history in reversed(self._latest.copy()):
            end = len(before) - 1
            if whole[end : end + 1] == b"," and whole.startswith(memoryview(before)[:end]):
                earlier, added = history, b"[" + whole[end + 1 :]
                break
        span.input, history = added, LastHistory(earlier, added)
        self._latest.append((whole, history))
        return history

    def forget(self) -> None:
        self._latest.clear()
