"""Rules that say where to start when there is no evidence. They propose no cause."""

from collections import defaultdict
from collections.abc import Iterator

from backtrail.diagnosis.rules.context import Evidence, RuleContext, is_read
from backtrail.trace.records import Source, Span

_FEW_PICKS = 2  # more is a search through them all


def writes(case: RuleContext) -> Iterator[Evidence]:
    """Guess at the writes. A request that called no tool is often about what an earlier one did."""
    earlier = [span for run in case.earlier for span in run.writes] if case.run.failed else []
    leading = (case.writes if case.tools else earlier)[:1]
    for span in (*earlier, *case.writes):
        leads = any(span is first for first in leading)
        which = "the first call" if leads else "a call"
        reason = f"no evidence, only a guess: this is {which} meant to change something"
        weight = 0.4 if leads else 0.15 if span.run == case.run.id or not case.tools else 0.1
        yield Evidence(span, "write", weight, reason, None)


def picked_record(case: RuleContext) -> Iterator[Evidence]:
    """Guess at the choice of one record among several that a reply offered."""
    chosen: defaultdict[str, list[tuple[Span, Source]]] = defaultdict(list)
    for span in case.tools:
        if is_read(span) and span.sources and len(span.sources) == 1 and span.sources[0].origin == "tool":
            chosen[span.name].append((span, span.sources[0]))
    for span, source in (pick for picks in chosen.values() if len(picks) <= _FEW_PICKS for pick in picks):
        picked = f"the agent picked {source.argument} {source.value} from what {source.tool or 'a tool'} gave"
        yield Evidence(
            span, "picked_record", 0.12, f"no evidence, only a guess: {picked}", None, source.argument
        )


def last_word(case: RuleContext) -> Iterator[Evidence]:
    """Guess at the last answer, so that a failed run always has a place to start."""
    if case.run.stop != "answered":
        span = max((*case.tools[-1:], *case.turns[-1:], case.tree[0]), key=lambda span: case.place[span.id])
        yield Evidence(span, "last_word", 0.1, f"the run stopped here ({case.run.stop})", None)
        return
    # A closing courtesy says less than the last answer that rested on a reply.
    informed = [turn for turn in case.answers if turn.replies]
    answer = (informed or case.answers or [case.tree[0]])[-1]
    yield Evidence(answer, "last_word", 0.14, "no evidence, only a guess: this gave the answer", None)
    for span in case.tools[-1:]:
        yield Evidence(span, "last_word", 0.05, "no evidence, only a guess: this was the last call", None)
