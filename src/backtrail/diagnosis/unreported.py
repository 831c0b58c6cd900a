"""Notes each new run's strong suspect, which puts it in a problem although nobody reported it."""

from collections.abc import Sequence

from backtrail.diagnosis.run_tree import RunTree
from backtrail.diagnosis.suspects import context_of, rank
from backtrail.store.interface import Batch, Store, StoredRun
from backtrail.trace.records import Assessment, Feedback
from backtrail.trace.symptoms import FROM_FEEDBACK
from backtrail.trace.times import now
from backtrail.trace.tree import build_tree

JOB, RUNS_AT_ONCE = "suspects", 100
_MOST_HELD_SPANS = 10_000  # of earlier runs, which a later one of their session may need


def note_suspects(store: Store, runs: Sequence[StoredRun]) -> None:
    """Store the rule and the span's id. Neither is a user's text, so nothing here needs masking."""
    trees: dict[str, RunTree] = {}
    notes, held = [], 0
    for run in runs:
        summary = run.summary
        if any(each.kind not in FROM_FEEDBACK for each in summary.symptoms):
            continue  # its spans say what went wrong
        if held > _MOST_HELD_SPANS:
            trees, held = {}, 0
        if not (spans := store.spans(summary.id)):
            continue
        trees[summary.id] = RunTree(summary, tree := build_tree(spans))
        held += len(tree)
        suspects = rank(context_of(store, run, tree, trees))
        found = next(
            ((each.rule, each.span) for each in suspects if each.strong and each.run == summary.id),
            ("", None),
        )
        noted = next(
            ((each.name, each.span) for each in summary.symptoms if each.kind == "suspect"), ("", None)
        )
        if found != noted:
            rule, span = found
            note = Feedback(
                id="", run=summary.id, verdict="suspect", at=now(), span=span, assessment=Assessment(rule)
            )
            notes.append(note.keyed())
    if notes:
        store.write(Batch(feedback=notes))
