"""Defines the context that rules read, and the evidence that they yield."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from backtrail.diagnosis.run_tree import RunTree
from backtrail.trace import format1_previews
from backtrail.trace.records import WRITES, Span, Summary

STRONG = 0.6
"""Evidence of this weight is shown even for a run that nobody reported."""

_WORDS = re.compile(r"[A-Z]?[a-z]+")
_READ_VERBS = {
    "get",
    "list",
    "find",
    "search",
    "read",
    "fetch",
    "look",
    "lookup",
    "query",
    "check",
    "view",
    "show",
}
_WRITE_VERBS = {
    *("add", "apply", "approve", "assign", "book", "buy", "cancel", "change", "charge", "close", "create"),
    *("delete", "edit", "exchange", "insert", "issue", "modify", "move", "pay", "place", "post", "publish"),
    *("refund", "register", "remove", "reserve", "reset", "return", "save", "schedule", "send", "set"),
    *("submit", "suspend", "transfer", "update", "upload", "write"),
}
_HAND_OFF = {"human", "escalate", "handoff", "handover", "operator", "supervisor"}


class Evidence(NamedTuple):
    span: Span
    rule: str
    weight: float  # from 0 to 1: how surely this alone marks the cause
    reason: str
    cause: str = "model"
    argument: str | None = None  # the argument's path, or the figure, that it is about


class RuleContext(RunTree):
    def __init__(self, run: Summary, tree: Sequence[Span], good: Sequence[RunTree]) -> None:
        super().__init__(run, tree)
        self.good = good
        self.turns = [span for span in tree if span.kind == "model"]
        self.place = {span.id: place for place, span in enumerate(tree)}

    def follows(self, good: RunTree) -> bool:
        """Return whether the run came later, as far as is known: a transcript has no start time."""
        own, its = self.run.started_at, good.run.started_at
        return not (own and its and its > own)

    @cached_property
    def writes(self) -> list[Span]:
        """Return the write calls, including refused ones."""
        return [span for span in self.tools if is_write(span)]

    @cached_property
    def answers(self) -> list[Span]:
        return [turn for turn in self.turns if not turn.asks and said(turn)]

    @cached_property
    def good_calls(self) -> dict[str, list[tuple[RunTree, Span]]]:
        """Return the successful calls of the good runs, by tool."""
        calls: defaultdict[str, list[tuple[RunTree, Span]]] = defaultdict(list)
        for good in self.good:
            for span in good.tools:
                if span.status == "ok":
                    calls[span.name].append((good, span))
        return calls

    @cached_property
    def user_words(self) -> dict[int | None, tuple[int, str]]:
        """Return, by turn, how often the user had spoken and the last thing that they said."""
        words, spoken = {}, (0, "")
        for before, turn in zip([None, *self.turns], self.turns, strict=False):
            if turn.input and not turn.replies and not (before and before.asks):
                spoken = (spoken[0] + 1, turn.input.preview)
            words[turn.turn] = spoken
        return words


Rule = Callable[[RuleContext], Iterator[Evidence]]


def said(turn: Span) -> str:
    return format1_previews.words_of(turn)


@lru_cache(maxsize=1024)
def words_of(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORDS.findall(name))


def is_hand_off(span: Span) -> bool:
    return not _HAND_OFF.isdisjoint(words_of(span.name))


def is_write(span: Span) -> bool:
    """Return whether a call writes, as declared or as its name suggests. A handover to a person does not."""
    if is_hand_off(span):
        return False
    if span.effect:
        return span.effect in WRITES
    words = words_of(span.name)
    return _READ_VERBS.isdisjoint(words) and not _WRITE_VERBS.isdisjoint(words[:2])


def is_read(span: Span) -> bool:
    return span.effect == "read" if span.effect else not _READ_VERBS.isdisjoint(words_of(span.name))
