"""Everything that a store derives from a run's spans and keeps for longer than them."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from msgspec import Struct, structs

from backtrail.trace.counters import count_run, feedback_counts
from backtrail.trace.records import Feedback, Span, Summary
from backtrail.trace.summary import has_failed, summarise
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
    tally: dict[str, int]  # counts that add up over runs: see `trace/tally.py`

    @property
    def cohort(self) -> Cohort:
        run = self.summary
        return Cohort(run.agent, run.env, run.version, tuple(run.models), tuple(run.prompts))

    @property
    def notable(self) -> bool:
        """It failed, wrote or met an error, so sampling keeps it."""
        run = self.summary
        return bool(run.failed or run.writes or run.tool_errors or run.rejections or self.tally.get("errors"))


def run_metrics(spans: Sequence[Span], stored_at: datetime, *, silent: bool = False) -> RunMetrics | None:
    """None for a trace that is no run. `silent` says that no more spans are expected."""
    if all(span.kind == "other" for span in spans):
        return None
    tree = build_tree(spans)
    summary = summarise(tree, stored_at, silent=silent)
    counts = count_run(summary, tree)
    if errors := sum(span.status == "error" for span in spans):
        counts["errors"] = errors
    if summary.failed:
        counts["failed"] = 1
    return RunMetrics(summary, counts)


def with_feedback(run: RunMetrics, feedback: Iterable[Feedback]) -> RunMetrics:
    """Needs no spans, so it also serves a frozen summary."""
    reports = [report for report in feedback if report.verdict == "wrong"]
    wrong = bool(reports)
    summary = structs.replace(run.summary, wrong=wrong, failed=has_failed(run.summary.stop, wrong))
    counts = run.tally | feedback_counts(run.tally, reports) | {"failed": int(summary.failed)}
    return RunMetrics(summary, {key: count for key, count in counts.items() if count})
