"""Assembles a run's answer from its stream. It is the same however the model's reply was cut into tokens."""

import re
from collections.abc import Sequence
from typing import Any

from backtrail.integrations.scattered_replies import scattered_replies
from backtrail.integrations.stream_events import Event, ServerSentEvents, read_event
from backtrail.streamed_text import InterleavedTexts
from backtrail.trace.raw import RawSpan
from backtrail.trace.values import MAX_BYTES, decode, snapshot

# The names of events that report on the work, and are the answer only if nothing else is streamed.
_IS_ASIDE = re.compile(
    r"(?i)(?:.*[._-])?(?:status|progress|ping|heartbeat|log|debug|thinking|reasoning\w*|tool\w*|\w*arguments)"
    r"(?:[._-].*)?|start|end|done|finish|complete|session|meta(?:data)?"
).fullmatch


class StreamedAnswer:
    def __init__(self) -> None:
        self._has_events = False  # else all items were plain text, or of unknown kinds
        self._is_plain = False  # it began as plain text, in which a line may look like an event's
        self._server_sent = ServerSentEvents()
        self._tokens, self._asides = InterleavedTexts(), InterleavedTexts()
        self._message = ""
        self._data: list[Any] = []
        self._versions: list[Any] | None = []  # the first and last object, while each grows into the next

    def add(self, item: Any) -> str | None:
        """Take an item. Return its text if it is a framework's event, which holds much else."""
        text = item.decode(errors="replace") if type(item) is bytes else item
        if type(text) is str and not self._is_plain and self._server_sent.takes(text):
            self._add_all(*self._server_sent.read(text))
        elif event := read_event(text):
            self._add_all(event)
            return None if type(text) is str else event.text
        elif type(text) is str:
            self._tokens.add(text)
            self._is_plain |= bool(text.strip()) and not self._has_events
        elif self._versions is not None:
            self._add_version(item, self._versions)
        return None

    def answer(self, turns: Sequence[RawSpan]) -> Any:
        """Return the text of the tokens, or else the last whole message, or else the events' data.

        `turns` are the run's latest model calls. Return None if the items themselves say it best.
        """
        if self._server_sent.is_inside_an_event:
            self._add_all(*self._server_sent.read("\n\n"))
        text = self._tokens.whole()
        pieces = self._tokens.pieces() if text else [snapshot(data)[0].decode() for data in self._data]
        if restored := scattered_replies(pieces, turns):
            return restored
        if not (self._has_events or text):
            return self._versions[1:] if self._versions and self._versions[0] != self._versions[-1] else None
        data = self._data[0] if len(self._data) == 1 else self._data
        return (text or self._message or data or self._asides.whole() or None) if self._has_events else None

    def _add_version(self, item: Any, versions: list[Any]) -> None:
        data = decode(snapshot(item, budget=MAX_BYTES)[0])
        is_version = type(data) in (dict, list) and (not versions or _grows_into(versions[-1], data))
        self._versions = [*versions[:1], data] if is_version else None

    def _add_all(self, *events: Event) -> None:
        for event in events:
            self._has_events = True
            if event.data:
                if self._data and _grows_into(self._data[-1], event.data):
                    self._data.pop()
                self._data.append(event.data)
            elif any(_IS_ASIDE(name[:100]) for key, name in event.source if key in ("type", "event")):
                self._asides.add(event.text, event.source)
            elif event.whole:
                self._message = event.text or self._message
            else:
                self._tokens.add(event.text, event.source)


def _grows_into(old: Any, new: Any) -> bool:
    """Tell whether `new` is a later version of a structured output that was still being written."""
    if type(old) is not type(new):
        return not old
    if type(old) is dict:
        return all(key in new and _grows_into(value, new[key]) for key, value in old.items())
    if type(old) is list:
        return len(old) <= len(new) and all(map(_grows_into, old, new))
    return not old or str(new).startswith(str(old).removesuffix(".0"))
