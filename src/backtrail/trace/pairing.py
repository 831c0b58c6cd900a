"""Pairs requests with their answers, for tool calls in messages and in spans alike."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Request = TypeVar("Request")
Key = Callable[[Any], object]


def pair_up(
    events: Sequence[Any],
    request_type: type[Request],
    keys: Sequence[Key],
    may_pair: Callable[[Request, Any], bool] | None = None,
) -> Iterator[tuple[Request, Any]]:
    """Give each answer the latest unanswered request before it that has the same key.

    The latest wins because call ids get reused. List one turn's requests in reverse, so that answers with
    equal keys take them in order. Keys go from the strongest evidence to the weakest: each is tried on what
    the earlier ones left unpaired.
    """
    for key in keys:
        waiting: dict[object, list[Request]] = {}
        paired: set[int] = set()
        unpaired = 0
        for event in events:
            if isinstance(event, request_type):
                if evidence := key(event):
                    waiting.setdefault(evidence, []).append(event)
            elif (free := waiting.get(key(event))) and (may_pair is None or may_pair(free[-1], event)):
                request = free.pop()
                paired.update((id(request), id(event)))
                yield request, event
            else:
                unpaired += 1
        if not unpaired:
            return
        if paired:
            events = [event for event in events if id(event) not in paired]
