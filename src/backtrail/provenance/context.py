"""All that a model had read when it spoke."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice

from backtrail.cache import LRUCache
from backtrail.llm.messages import Message, rejection_in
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
    """The model's own words are pages too, of origin `nowhere`: having said a thing is no source for it."""

    def __init__(self, history: Sequence[Message], request: bytes | None) -> None:
        self._history, self._request = history, request or b""

    @property
    def is_partial(self) -> bool:
        """The provider holds the earlier messages, or they are out of reach."""
        held_elsewhere = b'"previous_response_id":"' in self._request or b'"conversation":"' in self._request
        return held_elsewhere or len(self._history) > _REACH

    @cached_property
    def near(self) -> list[ContextItem]:
        """Oldest first."""
        count = len(self._history)
        return [page for place in range(max(count - _NEAR, 0), count) for page in self._pages(place)]

    @cached_property
    def _far(self) -> list[ContextItem]:
        """Newest first, and then the tools' definitions."""
        places = range(len(self._history) - 1, -1, -1)[_NEAR:_REACH]
        pages = [page for place in places for page in self._pages(place)]
        return [*pages, ContextItem("prompt", self._request.decode())] if self._request else pages

    @cached_property
    def replies(self) -> list[ContextItem]:
        """The near ones, newest first."""
        return [page for page in reversed(self.near) if page.origin == "tool"]

    @cached_property
    def fresh_replies(self) -> list[ContextItem]:
        """Those since the user last spoke."""
        spoke = max((place for place, page in enumerate(self.near) if page.origin == "user"), default=-1)
        return [page for page in reversed(self.near[spoke + 1 :]) if page.origin == "tool"]

    def said(self, count: int) -> list[ContextItem]:
        """The last things that the user and the agent said, newest first."""
        return list(islice((page for page in reversed(self.near) if page.is_speech), count))

    def first(self, holds: Callable[[ContextItem], bool]) -> ContextItem | None:
        """The page that brought a value in."""
        return self._best(self.near, holds)

    def latest(self, holds: Callable[[ContextItem], bool]) -> ContextItem | None:
        """For numbers, which recur by chance: the latest reply comes before all else."""
        return self._best(
            self.replies + [page for page in reversed(self.near) if page.origin != "tool"], holds
        )

    def _best(self, near: list[ContextItem], holds: Callable[[ContextItem], bool]) -> ContextItem | None:
        for page in near:
            if page.origin in ("user", "tool") and holds(page):
                return page
        return next((page for page in self._rest(near) if holds(page)), None)

    def _rest(self, near: list[ContextItem]) -> Iterator[ContextItem]:
        yield from (page for page in near if page.origin == "prompt")
        yield from (page for page in self._far if page.origin != "nowhere")
        yield from (page for page in near if page.origin == "nowhere")

    def _pages(self, place: int) -> list[ContextItem]:
        message = self._history[place]
        if known := _read.get(id(message), 2000):
            return known[1]
        pages = [ContextItem(_ORIGINS[message.role], message.text)] if message.text else []
        pages += [ContextItem("nowhere", call.arguments, call.name) for call in message.calls]
        for result in message.results:
            earlier = reversed(self._history[max(place - _CALL_REACH, 0) : place])
            call = next((call for said in earlier for call in said.calls if call.id == result.id), None)
            name, asked = (call.name, call.arguments) if call else (None, None)
            page = ContextItem("tool", result.content, result.name or name, result.id, asked)
            if rejection_in(result):
                _drop_echoes(page, asked)
            pages.append(page)
        _read.put(id(message), (message, pages), 500 + sum(len(page.text) for page in pages))
        return pages


def _drop_echoes(refusal: ContextItem, arguments: object) -> None:
    """“No order X” is no source for X."""
    for _, value in islice(leaves(arguments), _CALL_REACH):
        if type(value) is str and len(value) > 3:
            refusal.text = refusal.text.replace(value.lower(), " ")


def source_in(
    page: ContextItem | None, argument: str | None, value: str, detail: str | None = None
) -> Source:
    if page is None:
        return Source(argument, value, "nowhere", doubt="unsourced")
    if page.origin == "nowhere":  # the doubt is on the turn that first said it
        return Source(argument, value, "nowhere", detail=detail or "the agent had said it before")
    return Source(argument, value, page.origin, page.tool, page.call, detail)
