"""Rules that guess the usual causes when nothing points at one. They count only in a failed run."""

import re
from collections import defaultdict
from collections.abc import Iterator

from backtrail.diagnosis.rules.context import Evidence, RuleContext, is_hand_off, is_read, said
from backtrail.render.formatting import clipped
from backtrail.trace.records import Source, Span

_REFUSAL = re.compile(
    r"\b(?:(?:I|we)(?:'m|’m| am| are)? (?:unable|not able|cannot|can't|can’t)|(?:cannot|can't|can’t) be"
    r"|not possible|not (?:allowed|eligible|permitted)"
    r"|nie (?:mogę|możemy|można)|mümkün değil)\b[^.!?\n]*",
    re.IGNORECASE,
)
_ASKS_LEAVE = re.compile(r"\b(?:confirm|proceed|go ahead|shall I)\b", re.IGNORECASE)
_FEW_PICKS = 2  # more is a search through them all
_YES = re.compile(r"\W*(?:yes|tak|evet)\b", re.IGNORECASE)


def writes(case: RuleContext) -> Iterator[Evidence]:
    for place, span in enumerate(case.writes):
        which = "the first call" if place == 0 else "a call"
        reason = (
            f"{span.name} is {which} meant to change something, so check it against what the user asked for"
        )
        yield Evidence(span, "write", 0.15 if place else 0.4, reason, "tool_argument")


def picked_record(case: RuleContext) -> Iterator[Evidence]:
    """Suspect the choice of one record among several that a reply offered."""
    chosen: defaultdict[str, list[tuple[Span, Source]]] = defaultdict(list)
    for span in case.tools:
        if is_read(span) and span.sources and len(span.sources) == 1 and span.sources[0].origin == "tool":
            chosen[span.name].append((span, span.sources[0]))
    for span, source in (pick for picks in chosen.values() if len(picks) <= _FEW_PICKS for pick in picks):
        reason = f"the agent picked {source.argument} {source.value} from what {source.tool or 'a tool'} gave"
        yield Evidence(span, "picked_record", 0.13, reason, "tool_argument", source.argument)


def handed_off(case: RuleContext) -> Iterator[Evidence]:
    for span in filter(is_hand_off, case.tools):
        undone = "" if case.writes else ", having changed nothing"
        yield Evidence(
            span, "gave_up", 0.12 if case.writes else 0.28, f"the agent handed over with {span.name}{undone}"
        )


def refused_request(case: RuleContext) -> Iterator[Evidence]:
    """Suspect the agent's first refusal, unless it only asked for something missing."""
    for turn in case.answers:
        if (refusal := _REFUSAL.search(said(turn))) and " without " not in refusal[0]:
            reason = f"it turned the user down: “{clipped(refusal[0])}”"
            yield Evidence(turn, "gave_up", 0.16 if case.writes else 0.3, reason)
            return


def agreed_but_undone(case: RuleContext) -> Iterator[Evidence]:
    """Suspect a confirmation that the agent asked for and got, but that no write followed."""
    last_write = case.place[case.writes[-1].id] if case.writes else -1
    for asking, turn in zip(case.turns, case.turns[1:], strict=False):
        agreed = turn.input and not turn.replies and _YES.match(turn.input.preview)
        if agreed and case.place[turn.id] > last_write and _ASKS_LEAVE.search(said(asking)) and not turn.asks:
            yield Evidence(turn, "undone", 0.2, "the user said yes, and no write followed")
            return


def last_word(case: RuleContext) -> Iterator[Evidence]:
    """Suspect the last answer, so that a failed run always has a place to start."""
    if case.run.stop != "answered":
        span = max((*case.tools[-1:], *case.turns[-1:], case.tree[0]), key=lambda span: case.place[span.id])
        yield Evidence(span, "last_word", 0.1, f"the run stopped here ({case.run.stop})")
        return
    # A closing courtesy says less than the last answer that rested on a reply.
    informed = [turn for turn in case.answers if turn.replies]
    answer = (informed or case.answers or [case.tree[0]])[-1]
    reason = "this gave the answer; nothing recorded contradicts it, so the user may have expected another"
    yield Evidence(answer, "last_word", 0.14, reason, "user_expectation")
    for span in case.tools[-1:]:
        yield Evidence(
            span,
            "last_word",
            0.05,
            f"{span.name} gave the last data that the answer rests on",
            "missing_data",
        )
