"""Searches everything that a model had read when it answered."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

from backtrail.cache import LRUCache
from backtrail.llm.messages import Message
from backtrail.llm.pairing import calls_answered
from backtrail.llm.tool_results import rejection_in
from backtrail.provenance.context_items import ContextItem
from backtrail.provenance.figures import Day
from backtrail.trace.paths import leaves
from backtrail.trace.records import Origin, Source

_REACH = 1000  # messages looked through; in a longer chat no value is said to come from nowhere
_NEAR = 40  # messages, among which the first to hold a value is its source; further back, the latest
_CALL_REACH = 30
_ORIGINS: dict[str, Origin] = {"user": "user", "tool": "user", "assistant": "nowhere"}
# Many chats have the same system prompt and tool definitions, whose indexes are then built once.
_prompts: LRUCache[str | bytes, ContextItem] = LRUCache(8_000_000)  # bytes of memory
Holds = Callable[[ContextItem], bool]


class ContextIndex:
    """A chat's messages as context items. It grows with the chat, so each message is read once."""

    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.messages = list(messages)
        self.is_cut = False  # whether a text is too long to be searched to its end
        self._items: list[ContextItem] = []
        self._starts = [0]  # where each message's items begin

    def items(self, start: int, end: int) -> list[ContextItem]:
        """Return the items of the messages from `start` up to `end`."""
        for place in range(len(self._starts) - 1, end):
            self._items += (added := _items_of(self.messages, place))
            self.is_cut = self.is_cut or any(item.is_cut for item in added)
            self._starts.append(len(self._items))
        return self._items[self._starts[max(start, 0)] : self._starts[max(end, 0)]]


class ModelContext:
    """A model's input as context items. Its own earlier words have the origin `nowhere`.

    The input is the chat's first `count` messages, any `settings` passed with them, and the request.
    """

    def __init__(self, chat: ContextIndex, count: int, request: bytes | None, settings: Any = None) -> None:
        self._chat, self._count, self._request = chat, count, request or b""
        self._settings = [] if settings is None else [ContextItem("prompt", settings)]
        self._far: list[ContextItem] | None = None
        self.near = chat.items(count - _NEAR, count)  # the items of the latest messages, oldest first
        self.replies = [item for item in reversed(self.near) if item.origin == "tool"]  # newest first

    @property
    def is_partial(self) -> bool:
        """Whether some of the input is missing, because the provider holds it or there is too much."""
        held_elsewhere = b'"previous_response_id":"' in self._request or b'"conversation":"' in self._request
        return held_elsewhere or self._count > _REACH or self._chat.is_cut

    @property
    def fresh_replies(self) -> list[ContextItem]:
        """The tool results since the user's last message, newest first."""
        fresh = []
        for item in reversed(self.near):
            if item.origin == "user":
                break
            if item.origin == "tool":
                fresh.append(item)
        return fresh

    def said(self, count: int) -> list[ContextItem]:
        """Return the last messages of the user and the agent, newest first."""
        return list(islice((item for item in reversed(self.near) if item.is_speech), count))

    def first(self, hint: str, holds: Holds) -> ContextItem | None:
        """Return the item that introduced a value. Only items whose text has `hint` are asked."""
        return self._best(self.near, hint, holds)

    def with_word(self, word: str) -> ContextItem | None:
        return self._best(self.near, word, lambda item: item.holds(word))

    def with_day(self, days: Sequence[Day]) -> ContextItem | None:
        hint = str(days[0][2]) if len(days) == 1 else ""
        return self._best(self.near, hint, lambda item: any(map(item.holds_day, days)))

    def with_number(self, readings: Sequence[float], decimals: int) -> ContextItem | None:
        """Return the latest item that holds a number, tool results first. Numbers recur by chance."""

        def holds(item: ContextItem) -> bool:
            return item.holds_number(readings[0], decimals) or (
                len(readings) > 1 and item.holds_number(readings[1], decimals)
            )

        # Rounding changes the whole part only of a number that it makes whole.
        hint = (
            str(int(readings[0]) % 1000) if len(readings) == 1 and (readings[0] % 1 or not decimals) else ""
        )
        for item in self.replies:
            if hint in item.text and holds(item):
                return item
        return self._best([item for item in reversed(self.near) if item.origin != "tool"], hint, holds)

    def _best(self, near: list[ContextItem], hint: str, holds: Holds) -> ContextItem | None:
        for item in near:
            if item.origin in ("user", "tool") and hint in item.text and holds(item):
                return item
        prompts = [item for item in near if item.origin == "prompt"]
        own = [item for item in near if item.origin == "nowhere"]
        for item in (*self._settings, *prompts, *self._earlier(), *own):
            if hint in item.text and holds(item):
                return item
        return None

    def _earlier(self) -> list[ContextItem]:
        """Return what the model was given before the latest messages, newest first, and then its tools."""
        if self._far is None:
            items = self._chat.items(self._count - _REACH, self._count - _NEAR)
            self._far = [item for item in reversed(items) if item.origin != "nowhere"]
            self._far += [_prompt(self._request)] if self._request else []
        return self._far


def _prompt(text: str | bytes) -> ContextItem:
    if (item := _prompts.get(text)) is None:
        item = ContextItem("prompt", text if isinstance(text, str) else text.decode())
        _prompts.put(text, item, 500 + 25 * len(text))
    return item


def _items_of(messages: list[Message], place: int) -> list[ContextItem]:
    message = messages[place]
    items = []
    if text := message.text:
        items.append(_prompt(text) if message.role == "system" else ContextItem(_ORIGINS[message.role], text))
    if message.system:
        items.append(_prompt(message.system))
    for call in message.calls:
        items.append(ContextItem("nowhere", call.arguments, call.name))
    calls = calls_answered(messages, place) if message.results else {}
    for result in message.results:
        answered = calls.get(id(result))
        name, asked = (answered.name, answered.arguments) if answered else (None, None)
        item = ContextItem("tool", result.content, result.name or name, result.id, asked)
        if rejection_in(result):
            _drop_echoes(item, asked)
        items.append(item)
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
