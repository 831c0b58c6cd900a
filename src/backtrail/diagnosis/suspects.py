"""Ranks the spans most likely to have caused a run's trouble, each with its evidence."""

import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct, structs

from backtrail.diagnosis.rules import RULES
from backtrail.diagnosis.rules.context import STRONG, Evidence, RuleContext
from backtrail.diagnosis.run_tree import good_runs
from backtrail.store.interface import Store, StoredRun
from backtrail.trace.records import Span

MOST_SUSPECTS = 10


class Suspect(Struct):
    span: str
    turn: int | None
    rule: str
    reason: str
    name: str = ""  # the span's
    cause: str = "model"  # what to propose in triage
    strong: bool = False  # shown even if nobody reported the run
    argument: str | None = None  # the argument's path, or the figure, that the reason is about


def find_suspects(store: Store, run: StoredRun, tree: Sequence[Span]) -> list[Suspect]:
    """Return the suspects, the most likely first, with at most one for each span."""
    summary = run.summary
    if any(symptom.kind == "check" for symptom in summary.symptoms):  # as much a reason to look as a report
        summary = structs.replace(summary, failed=True)
    return rank(RuleContext(summary, tree, good_runs(store, run))) if tree else []


def rank(case: RuleContext) -> list[Suspect]:
    by_span: defaultdict[str, dict[str, Evidence]] = defaultdict(dict)
    for rule in RULES:
        for evidence in rule(case):
            known = by_span[evidence.span.id].get(evidence.rule)
            if (case.run.failed or _is_strong(evidence)) and (not known or evidence.weight > known.weight):
                by_span[evidence.span.id][evidence.rule] = evidence
    scored = []
    explained = 0.0
    for span in sorted(filter(by_span.get, by_span), key=case.place.__getitem__):
        found = by_span[span].values()
        weight = 1 - math.prod(1 - evidence.weight for evidence in found)
        # What follows a likely cause is often its effect.
        scored.append((weight * (1 - explained), max(found, key=lambda evidence: evidence.weight)))
        explained = max(explained, 0.6 * weight**2)
    scored.sort(key=lambda pair: -pair[0])
    return [_suspect(evidence) for _, evidence in scored[:MOST_SUSPECTS]]


def _is_strong(evidence: Evidence) -> bool:
    return evidence.weight >= STRONG


def _suspect(evidence: Evidence) -> Suspect:
    span = evidence.span
    return Suspect(
        span.id,
        span.turn,
        evidence.rule,
        evidence.reason,
        span.name,
        evidence.cause,
        _is_strong(evidence),
        evidence.argument,
    )
