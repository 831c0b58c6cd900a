"""Defines the context that rules read, and the evidence that they yield."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from typing import NamedTuple

from backtrail.diagnosis.run_tree import GoodRuns, RunTree
from backtrail.render.formatting import clipped
from backtrail.trace import format1_previews
from backtrail.trace.records import WRITES, Span, Summary

STRONG = 0.6
"""Evidence of this weight is shown even for a run that nobody reported."""

ADMISSION = re.compile(
    r"\b(?:unfortunately|sorry|apolog\w+|unable|cannot|not|no longer|error|issue|failed|unavailable"
    r"|insufficient|niestety|nie|maalesef)\b|n[’']t\b",
    re.IGNORECASE,
)
"""Finds words with which an agent tells the user that something cannot be done."""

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
    cause: str | None = "model"  # None for a guess
    argument: str | None = None  # the argument's path, or the figure, that it is about


class RuleContext(RunTree):
    def __init__(
        self,
        run: Summary,
        tree: Sequence[Span],
        good_runs: GoodRuns,
        read_earlier: Callable[[], Sequence[RunTree]],
    ) -> None:
        super().__init__(run, tree)
        self.good_runs, self._read_earlier = good_runs, read_earlier
        self.turns = [span for span in tree if span.kind == "model"]
        self.place = {span.id: place for place, span in enumerate(tree)}

    @cached_property
    def good(self) -> list[RunTree]:
        return [other for other in self.good_runs if other.run.id != self.run.id]

    @cached_property
    def earlier(self) -> list["RuleContext"]:
        """Return the earlier runs of the session, oldest first. They are read only if a rule needs them."""
        runs: list[RuleContext] = []
        for each in self._read_earlier():
            runs.append(RuleContext(each.run, each.tree, self.good_runs, partial(list, tuple(runs))))
        return runs

    @cached_property
    def done_writes(self) -> list[Span]:
        """Return the session's writes that went through, up to the end of this run."""
        return [span for run in (*self.earlier, self) for span in run.writes if span.status == "ok"]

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
        """Return the good runs' successful calls of the tools that this run called."""
        calls: defaultdict[str, list[tuple[RunTree, Span]]] = defaultdict(list)
        for good in self.good_runs.calling({span.name for span in self.tools}):
            for span in good.tools:
                if span.status == "ok" and good.run.id != self.run.id:
                    calls[span.name].append((good, span))
        return calls

    @cached_property
    def written_with(self) -> dict[str | None, Span]:
        """Return the last successful write for each hash of arguments."""
        done = (span for span in self.writes if span.status == "ok")
        return {span.input.hash: span for span in done if span.input and span.input.hash}

    @cached_property
    def last_call(self) -> Span:
        """Return the last tool or model call, or the root if there is none."""
        return max((self.tree[0], *self.tools[-1:], *self.turns[-1:]), key=lambda span: self.place[span.id])

    @cached_property
    def user_messages(self) -> list[tuple[int, str]]:
        """Return what the user said, each text with the place of the first turn that read it."""
        return [
            (self.place[turn.id], message.text)
            for turn in self.turns
            for message in (turn.input and turn.input.messages) or ()
            if message.role == "user"
        ]

    def messages_before(self, span: Span) -> int:
        """Return how many messages the user had sent by the time of this span."""
        return bisect(self.user_messages, self.place[span.id], key=itemgetter(0))


Rule = Callable[[RuleContext], Iterator[Evidence]]


def said(turn: Span) -> str:
    return format1_previews.words_of(turn)


def is_cited(answer: Span, call: Span) -> bool:
    """Return whether a figure in the answer came from that call's reply."""
    return any(source.call in (call.id, call.call_id) for source in answer.sources or () if source.call)


def trouble(span: Span) -> str:
    """Describe how a call failed."""
    if span.rejection:
        return f"was refused ({clipped(span.rejection.reason or span.rejection.kind, 120)})"
    message = f" ({clipped(span.error.message, 120)})" if span.error and span.error.message else ""
    return f"raised {span.error.type}{message}" if span.error else "failed"


@lru_cache(maxsize=1024)
def words_of(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORDS.findall(name))


def is_write(span: Span) -> bool:
    """Return whether a call writes, as declared or as its name suggests. A handover to a person does not."""
    if not _HAND_OFF.isdisjoint(words_of(span.name)):
        return False
    if span.effect:
        return span.effect in WRITES
    words = words_of(span.name)
    return _READ_VERBS.isdisjoint(words) and not _WRITE_VERBS.isdisjoint(words[:2])


def is_read(span: Span) -> bool:
    return span.effect == "read" if span.effect else not _READ_VERBS.isdisjoint(words_of(span.name))
