"""Searches everything that a model had read when it answered."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice

from backtrail.cache import LRUCache
from backtrail.llm.messages import Message
from backtrail.llm.pairing import calls_answered
from backtrail.llm.tool_results import rejection_in
from backtrail.provenance.context_items import ContextItem
from backtrail.trace.paths import leaves
from backtrail.trace.records import Origin, Source

_REACH = 1000  # messages looked through; in a longer chat no value is said to come from nowhere
_NEAR = 40  # messages, among which the first to hold a value is its source; further back, the latest
_CALL_REACH = 30
_ORIGINS: dict[str, Origin] = {"system": "prompt", "user": "user", "tool": "user", "assistant": "nowhere"}
# A history that is sent again has the same objects. Holding the message keeps its id from being reused.
_read: LRUCache[int, tuple[Message, list[ContextItem]]] = LRUCache(8_000_000)


class ModelContext:
    """A model's input as context items. Its own earlier words have the origin `nowhere`."""

    def __init__(self, history: Sequence[Message], request: bytes | None) -> None:
        self._history, self._request = history, request or b""

    @property
    def is_partial(self) -> bool:
        """Whether earlier messages are missing, because the provider holds them or there are too many."""
        held_elsewhere = b'"previous_response_id":"' in self._request or b'"conversation":"' in self._request
        return held_elsewhere or len(self._history) > _REACH

    @cached_property
    def near(self) -> list[ContextItem]:
        """The items of the latest messages, oldest first."""
        count = len(self._history)
        return [item for place in range(max(count - _NEAR, 0), count) for item in self._items(place)]

    @cached_property
    def _far(self) -> list[ContextItem]:
        """The items of earlier messages, newest first, and then the tool definitions."""
        places = range(len(self._history) - 1, -1, -1)[_NEAR:_REACH]
        items = [item for place in places for item in self._items(place)]
        return [*items, ContextItem("prompt", self._request.decode())] if self._request else items

    @cached_property
    def replies(self) -> list[ContextItem]:
        """The tool results in `near`, newest first."""
        return [item for item in reversed(self.near) if item.origin == "tool"]

    @cached_property
    def fresh_replies(self) -> list[ContextItem]:
        """The tool results since the user's last message."""
        spoke = max((place for place, item in enumerate(self.near) if item.origin == "user"), default=-1)
        return [item for item in reversed(self.near[spoke + 1 :]) if item.origin == "tool"]

    def said(self, count: int) -> list[ContextItem]:
        """Return the last messages of the user and the agent, newest first."""
        return list(islice((item for item in reversed(self.near) if item.is_speech), count))

    def first(self, holds: Callable[[ContextItem], bool]) -> ContextItem | None:
        """Return the item that introduced a value."""
        return self._best(self.near, holds)

    def latest(self, holds: Callable[[ContextItem], bool]) -> ContextItem | None:
        """Return the latest item that holds a value, tool results first. Numbers recur by chance."""
        return self._best(
            self.replies + [item for item in reversed(self.near) if item.origin != "tool"], holds
        )

    def _best(self, near: list[ContextItem], holds: Callable[[ContextItem], bool]) -> ContextItem | None:
        for item in near:
            if item.origin in ("user", "tool") and holds(item):
                return item
        return next((item for item in self._rest(near) if holds(item)), None)

    def _rest(self, near: list[ContextItem]) -> Iterator[ContextItem]:
        yield from (item for item in near if item.origin == "prompt")
        yield from (item for item in self._far if item.origin != "nowhere")
        yield from (item for item in near if item.origin == "nowhere")

    def _items(self, place: int) -> list[ContextItem]:
        message = self._history[place]
        if known := _read.get(id(message), 2000):
            return known[1]
        items = [ContextItem(_ORIGINS[message.role], message.text)] if message.text else []
        items += [ContextItem("prompt", message.system)] if message.system else []
        items += [ContextItem("nowhere", call.arguments, call.name) for call in message.calls]
        calls = calls_answered(self._history, place) if message.results else {}
        for result in message.results:
            call = calls.get(id(result))
            name, asked = (call.name, call.arguments) if call else (None, None)
            item = ContextItem("tool", result.content, result.name or name, result.id, asked)
            if rejection_in(result):
                _drop_echoes(item, asked)
            items.append(item)
        _read.put(id(message), (message, items), 500 + sum(len(item.text) for item in items))
        return items


def _drop_echoes(rejection: ContextItem, arguments: object) -> None:
    """Remove a call's arguments from its rejection, because "No order X" is not a source for X."""
    for _, value in islice(leaves(arguments), _CALL_REACH):
        if type(value) is str and len(value) > 3:
            rejection.text = rejection.text.replace(value.lower(), " ")


def source_in(
    item: ContextItem | None, argument: str | None, value: str, detail: str | None = None
) -> Source:
    if item is None:
        return Source(argument, value, "nowhere", doubt="unsourced")
    if item.origin == "nowhere":  # the doubt is on the turn that first said it
        return Source(argument, value, "nowhere", detail=detail or "the agent had said it before")
    return Source(argument, value, item.origin, item.tool, item.call, detail)
