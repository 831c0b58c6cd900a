"""Derives a run's summary and counters, which a store keeps for longer than its spans."""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct, structs

from backtrail.trace.counters import Signal, count_run, feedback_counts, with_scores
from backtrail.trace.records import Feedback, Span, Summary
from backtrail.trace.summary import MAX_LISTED, has_failed, summarise
from backtrail.trace.symptoms import SpanLoader, symptoms_after, symptoms_in, with_symptoms
from backtrail.trace.tree import build_tree


class Cohort(Struct, frozen=True, array_like=True):
    """Runs of one agent that ran the same code, models and prompts."""

    agent: str
    env: str | None
    version: str | None
    models: tuple[str, ...]
    prompts: tuple[str, ...]


class RunMetrics(Struct):
    summary: Summary
    counters: dict[str, int]  # counts that add up over runs: see `trace/counters.py`

    @property
    def cohort(self) -> Cohort:
        run = self.summary
        return Cohort(run.agent, run.env, run.version, tuple(run.models), tuple(run.prompts))

    @property
    def notable(self) -> bool:
        """Whether the run failed, wrote or has a problem, so that sampling keeps it."""
        run, errors = self.summary, self.counters.get(Signal.SPAN_ERRORS)
        return bool(run.failed or run.writes or run.tool_errors or run.rejections or errors or run.problems)


def run_metrics(spans: Sequence[Span], stored_at: datetime, *, silent: bool = False) -> RunMetrics | None:
    """Return a run's metrics, or None if the trace is not a run. `silent`: no more spans are expected."""
    if all(span.kind == "other" for span in spans):
        return None
    tree = build_tree(spans)
    summary = summarise(tree, stored_at, silent=silent)
    if symptoms := symptoms_in(summary, tree):
        summary = with_symptoms(summary, symptoms)
    counts = count_run(summary, tree)
    if errors := sum(span.status == "error" for span in spans):
        counts[Signal.SPAN_ERRORS.key()] = errors
    return RunMetrics(summary, counts)


def with_feedback(run: RunMetrics, feedback: Sequence[Feedback], spans: SpanLoader) -> RunMetrics:
    """Apply all of a run's feedback, oldest first, to its metrics. This works after its spans expire."""
    reports = [report for report in feedback if report.verdict == "wrong"]
    wrong = bool(reports)
    scores = dict(run.summary.scores)
    for each in filter(None, (each.assessment for each in feedback)):
        if each.value is not None and (each.name in scores or len(scores) < MAX_LISTED):
            scores[each.name] = each.value
        elif each.definition:  # a check that could not be made leaves no earlier result standing
            scores.pop(each.name, None)
    summary = structs.replace(
        with_symptoms(run.summary, symptoms_after(run.summary, feedback, spans)),
        wrong=wrong,
        failed=has_failed(run.summary.stop, wrong),
        scores=dict(sorted(scores.items())),
    )
    counts = with_scores(run.counters, scores) | feedback_counts(run.counters, reports)
    counts[Signal.FAILED.key()] = int(summary.failed)
    return RunMetrics(summary, {key: count for key, count in counts.items() if count})
