"""A run as whole numbers that add up over runs. All signals and findings are read from their sums.

A key is a family and its labels, joined by tabs. A count of zero is left out.

| key | counts |
|---|---|
| runs, tool_calls, tool_errors, rejections, irreversible, tokens_in, tokens_cached, tokens_out | the sum |
| nanodollars, unpriced | the known cost; runs with a model call and no known cost |
| started, undated | the sum of start times, which orders versions; runs without one |
| cost_log, cost_log2, costless | the sum of cost buckets, and of their squares; runs in neither |
| stop STOP, steps N, turns N, cost BUCKET, cost_band BAND | runs |
| forced, refused, looped, crowded | runs with a brake, a rejection, a loop, a nearly full context |
| rejected KIND TOOL, errored TOOL, retries NAME | calls |
| met KIND, retried NAME | runs with such a rejection or retry |
| retry_nanodollars NAME, retry_ms NAME | what those retries took |
| step NAME BUCKET, tool NAME BUCKET | spans, by their seconds |
| context TURN BUCKET, window MODEL TOKENS | model calls, by their input tokens and their model's window |
| wrong, cause CAUSE, triaged_arguments | from feedback |
| with TOOL VERSION OUTCOME | each of `OUTCOMES` again, for the runs that called this version |
"""

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from backtrail.trace.buckets import band_of, bucket_of
from backtrail.trace.records import BRAKES, Feedback, Span, Summary

EPOCH = datetime(2025, 1, 1, tzinfo=UTC)  # near, so that millions of times sum within 64 bits
MILLISECOND = timedelta(milliseconds=1)
NANO = 10**9
LOOP_CALLS = 3  # the same call this often is a loop
CROWDED = 0.8  # of the context window
TURN_GROUPS = (1, 2, 3, 4, 5, 6, 8, 11, 16, 21, 31, 51, 101)  # the first turn of each
OUTCOMES = ("runs", "started", "undated", "forced", "refused", "wrong", "cost_log", "cost_log2", "costless")
MAX_NAMES = 60
OTHER = "(other)"
_MAX_AMOUNT = 10**15
_ID = re.compile(r"<\w+:[0-9a-f]+>|\b[0-9a-f]{8}-[0-9a-f-]{27}\b|\b[0-9a-f]{12,}\b|\d{3,}")


def key(*parts: object) -> str:
    return "\t".join(map(str, parts))


def count_run(summary: Summary, tree: Sequence[Span]) -> dict[str, int]:
    sheet = _Counters(summary)
    for span in tree:
        sheet.add(span)
    return sheet.close()


def feedback_counts(counts: Mapping[str, int], reports: Sequence[Feedback]) -> dict[str, int]:
    """What the reports of a wrong answer add to a run's tally, or take from it when they have changed."""
    wrong = int(bool(reports))
    tools = [
        name.removesuffix("runs") for name in counts if name.startswith("with\t") and name.endswith("\truns")
    ]
    return {
        **{name: 0 for name in counts if name.startswith("cause\t")},
        **{f"{tool}wrong": wrong for tool in tools},
        **{key("cause", _label(report.cause)): 1 for report in reports if report.cause},
        "wrong": wrong,
        "triaged_arguments": len({report.span for report in reports if report.cause == "tool_argument"}),
    }


def _label(text: str) -> str:
    return " ".join(text.split())[:120]


@lru_cache(maxsize=4096)
def _without_ids(name: str) -> str:
    """`order 1041` and `order 1042` are one step."""
    return _label(_ID.sub("#", name))


def _whole(amount: float | None, unit: int = 1) -> int:
    """Bounded, so that one absurd figure cannot overflow a sum."""
    return round(min(amount * unit, _MAX_AMOUNT)) if amount and amount > 0 and math.isfinite(amount) else 0


class _Counters:
    def __init__(self, run: Summary) -> None:
        self.run = run
        self.counts: defaultdict[str, int] = defaultdict(int)
        self.names: set[str] = set()
        self.versions: dict[str, str] = {}
        self.calls: Counter[tuple[str, str]] = Counter()
        self.turn_costs: dict[int | None, float | None] = {}
        self.failed_in: dict[str, int | None] = {}  # by tool: the turn of its last call, if that failed

    def add(self, span: Span) -> None:
        if span.kind == "model":
            self._add_model(span)
        elif span.kind == "tool":
            self._add_tool(span)
        elif span.kind == "step" and span.duration_s is not None:
            self.counts[f"step\t{self._name(span.name)}\t{bucket_of(span.duration_s)}"] += 1

    def _name(self, name: str) -> str:
        name = _without_ids(name)
        if len(self.names) < MAX_NAMES:
            self.names.add(name)
        return name if name in self.names else OTHER

    def _add_model(self, span: Span) -> None:
        self.turn_costs[span.turn] = span.cost
        if span.retries:
            self._add_retries(span, _label(span.model or span.requested_model or span.name), span.cost)
        if span.tokens_in is None:
            return
        group = TURN_GROUPS[bisect_right(TURN_GROUPS, span.turn or 1) - 1]
        self.counts[f"context\t{group}\t{bucket_of(span.tokens_in)}"] += 1
        if window := span.context_window:
            self.counts[f"window\t{_label(span.model or span.name)}\t{window}"] += 1
            if span.tokens_in > CROWDED * window:
                self.counts["crowded"] = 1

    def _add_tool(self, span: Span) -> None:
        name, counts = self._name(span.name), self.counts
        if span.duration_s is not None:
            counts[f"tool\t{name}\t{bucket_of(span.duration_s)}"] += 1
        if span.version and name != OTHER:
            self.versions[name] = span.version
        if span.input and span.input.hash:
            self.calls[span.name, span.input.hash] += 1
        if span.retries:
            # A retry that the code makes by itself takes no further model turn.
            asked_again = self.failed_in.get(name, span.turn) != span.turn
            self._add_retries(span, name, self.turn_costs.pop(span.turn, None) if asked_again else None)
        self.failed_in.pop(name, None)
        if span.status == "rejected":
            kind = self._name(span.rejection.kind) if span.rejection else "rejected"
            counts[key("rejected", kind, name)] += 1
            counts[key("met", kind)] = 1
        elif span.status == "error":
            counts[key("errored", name)] += 1
            self.failed_in[name] = span.turn

    def _add_retries(self, span: Span, name: str, cost: float | None) -> None:
        self.counts[key("retries", name)] += _whole(span.retries)
        self.counts[key("retried", name)] = 1
        self.counts[key("retry_nanodollars", name)] += _whole(cost, NANO)
        self.counts[key("retry_ms", name)] += _whole(span.duration_s, 1000)

    def close(self) -> dict[str, int]:
        run, counts = self.run, self.counts
        outcomes = _outcomes(run)
        counts |= outcomes
        counts |= {
            f"stop\t{run.stop}": 1,
            f"steps\t{run.steps}": 1,
            f"turns\t{run.turns}": 1,
            "looped": int(max(self.calls.values(), default=0) >= LOOP_CALLS),
            "tool_calls": run.tool_calls,
            "tool_errors": run.tool_errors,
            "rejections": run.rejections,
            "irreversible": run.irreversible,
            "tokens_in": _whole(run.tokens_in),
            "tokens_cached": _whole(run.tokens_cached),
            "tokens_out": _whole(run.tokens_out),
            "nanodollars": _whole(run.cost, NANO),
            "unpriced": int(run.cost is None and run.turns > 0),
        }
        if run.cost is not None:
            counts[f"cost\t{bucket_of(run.cost)}"] = counts[f"cost_band\t{band_of(run.cost)}"] = 1
        for name, version in self.versions.items():
            tool = f"with\t{name}\t{_label(version)}\t"
            counts |= {tool + outcome: count for outcome, count in outcomes.items()}
        return {name: count for name, count in counts.items() if count}


def _outcomes(run: Summary) -> dict[str, int]:
    """What a change of version is tested for."""
    bucket = bucket_of(run.cost) if run.cost else 0
    outcomes = {
        "runs": 1,
        "started": (run.started_at - EPOCH) // MILLISECOND if run.started_at else 0,
        "undated": int(run.started_at is None),
        "forced": int(run.stop in BRAKES),
        "refused": int(run.rejections > 0),
        "cost_log": bucket,
        "cost_log2": bucket * bucket,
        "costless": int(not run.cost),
    }
    return {name: count for name, count in outcomes.items() if count}
