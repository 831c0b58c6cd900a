"""Pairs the tool calls in a conversation's messages with their results."""

from collections.abc import Callable, Iterable, Sequence

from backtrail.llm.messages import Message, MessageCall, MessageResult
from backtrail.trace.pairing import pair_up

_PAIRING_REACH = 100  # messages
_PAIRING_KEYS = (lambda each: each.id, lambda each: each.name, lambda each: True)


def pair_results(messages: Iterable[Message]) -> list[tuple[MessageCall, MessageResult]]:
    """Pair each tool result with the call that it answers, in the order of the results."""
    events: list[MessageCall | MessageResult] = []
    turn: list[MessageCall] = []  # some formats spread a turn's calls over several messages
    for message in messages:
        if message.role != "assistant" or message.results:
            events += [*reversed(turn), *message.results]
            turn = []
        turn += message.calls
    calls = {id(result): call for call, result in pair_up(events, MessageCall, _PAIRING_KEYS, _ids_agree)}
    return [(calls[id(each)], each) for each in events if type(each) is MessageResult and id(each) in calls]


def calls_answered(history: Sequence[Message], place: int) -> dict[int, MessageCall]:
    """Return the calls of the turn before this place, each under `id()` of the result that answers it."""
    results, before = history[place].results, history[place - 1] if place else None
    if before and len(before.calls) == len(results) == 1 and before.calls[0].id == results[0].id is not None:
        return {id(results[0]): before.calls[0]}  # the usual case
    start = start_of_turn(lambda at: history[at].role, place, max(place - _PAIRING_REACH, 0))
    return {id(result): call for call, result in pair_results(history[start : place + 1])}


def start_of_turn(role_at: Callable[[int], str], place: int, earliest: int = 0) -> int:
    """Return where the model's latest turn at or before this place starts. It may be several messages."""
    while place > earliest and role_at(place) != "assistant":
        place -= 1
    while place > earliest and role_at(place - 1) == "assistant":
        place -= 1
    return place


def _ids_agree(call: MessageCall, result: MessageResult) -> bool:
    return not (call.id and result.id) or call.id == result.id
