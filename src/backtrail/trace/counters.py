"""Declares the signals, and counts them for one run.

A run's counters are whole numbers that add up over runs, and every figure and finding is read from their
sums. To add a signal, add a row to `Signal` and count it below. If the row has a caption, the command, the
API and the page list it with no further change. A figure derived from it goes in `metrics/signals.py`.
"""

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from functools import lru_cache
from typing import Self

from backtrail.trace.buckets import band_of, bucket_of
from backtrail.trace.records import BRAKES, MAX_SCORE, Feedback, Span, Summary

EPOCH = datetime(2025, 1, 1, tzinfo=UTC)  # near, so that millions of times sum within 64 bits
MILLISECOND = timedelta(milliseconds=1)
NANO = 10**9
LOOP_CALLS = 3  # the same call this often is a loop
CROWDED = 0.8  # of the context window
TURN_GROUPS = (1, 2, 3, 4, 5, 6, 8, 11, 16, 21, 31, 51, 101)  # the first turn of each
MAX_NAMES = 60
OTHER = "(other)"
SCORE_UNITS = 10**4  # scores are summed to four decimals
SQUARES_SPLIT = 10**10  # their squares are summed in two parts, so that neither overflows
_MAX_AMOUNT = 10**15
_ID = re.compile(r"<\w+:[0-9a-f]+>|\b[0-9a-f]{8}-[0-9a-f-]{27}\b|\b[0-9a-f]{12,}\b|\d{3,}")


class Signal(StrEnum):
    """Every counter: its stored name, the labels that its keys carry, and a caption if it is listed as it is.

    A key is the stored name and the labels, joined by tabs. A count of zero is not stored.
    """

    labels: tuple[str, ...]
    caption: str | None

    def __new__(cls, stored_name: str, labels: str = "", caption: str | None = None) -> Self:
        signal = str.__new__(cls, stored_name)
        signal._value_, signal.labels, signal.caption = stored_name, tuple(labels.split()), caption
        return signal

    # Runs
    RUNS = "runs"
    FAILED = "failed"
    WRONG = "wrong"
    FORCED = "forced"
    WITH_REJECTION = "refused"
    UNPRICED = "unpriced"  # called a model, and its cost is unknown
    LOOPED = "looped", "", "Runs that repeated a call"
    CROWDED = "crowded", "", "Runs with a nearly full context"
    CUT_OFF = "cut_off", "", "Runs with a reply cut off by length"
    MODEL_REFUSED = "model_refused", "", "Runs in which the model refused"
    STOP = "stop", "reason"
    STEPS = "steps", "count"
    TURNS = "turns", "count"
    COST = "cost", "bucket"
    COST_BAND = "cost_band", "band"
    CAUSE = "cause", "cause"
    WITH_REJECTION_KIND = "met", "kind"
    WITH_RETRY = "retried", "name"
    SCORED = "scored", "name"
    # Calls and spans
    TOOL_CALLS = "tool_calls"
    TOOL_ERRORS = "tool_errors"
    REJECTIONS = "rejections"
    IRREVERSIBLE = "irreversible", "", "Irreversible calls"
    SPAN_ERRORS = "errors"
    TRIAGED_ARGUMENTS = "triaged_arguments"
    REJECTED = "rejected", "kind tool"
    ERRORED = "errored", "tool"
    RETRIES = "retries", "name"
    STEP_SECONDS = "step", "name bucket"
    TOOL_SECONDS = "tool", "name bucket"
    CONTEXT_TOKENS = "context", "turn bucket"
    CONTEXT_WINDOW = "window", "model tokens"
    # Amounts
    TOKENS_IN = "tokens_in"
    TOKENS_CACHED = "tokens_cached"
    TOKENS_OUT = "tokens_out"
    NANODOLLARS = "nanodollars"
    RETRY_NANODOLLARS = "retry_nanodollars", "name"
    RETRY_MS = "retry_ms", "name"
    SCORE_SUM = "score_sum", "name"
    # For comparing versions
    SCORE_SQUARES = "score_squares", "name"
    SCORE_SQUARES_HIGH = "score_squares_high", "name"
    STARTED = "started"  # the sum of start times
    UNDATED = "undated"  # runs with no start time
    COST_LOG = "cost_log"  # the sum of cost buckets
    COST_LOG_SQUARES = "cost_log2"
    COSTLESS = "costless"  # runs in neither of those sums
    WITH_TOOL = (
        "with",
        "tool version outcome",
    )  # each outcome or score counter, for the runs that called this version

    def key(self, *labels: object) -> str:
        """Return the stored key for these labels."""
        if len(labels) != len(self.labels):
            raise TypeError(f"{self.name} takes the labels {self.labels}, but was given {labels}.")
        return "\t".join([self._value_, *map(str, labels)]) if labels else self._value_


# What a change of version is tested for.
OUTCOMES = (
    *(Signal.RUNS, Signal.STARTED, Signal.UNDATED, Signal.FORCED, Signal.WITH_REJECTION, Signal.WRONG),
    *(Signal.COST_LOG, Signal.COST_LOG_SQUARES, Signal.COSTLESS),
)
SCORE_SIGNALS = (Signal.SCORED, Signal.SCORE_SUM, Signal.SCORE_SQUARES, Signal.SCORE_SQUARES_HIGH)
_SCORE_KEYS = tuple(signal.key("") for signal in SCORE_SIGNALS)
_WITH_TOOL = f"{Signal.WITH_TOOL}\t"
_KINDS = (Signal.WITH_REJECTION_KIND, Signal.REJECTED)
# The places of the labels that quote a run, by signal.
_QUOTED: dict[str, list[int]] = {
    signal: [at for at, label in enumerate(signal.labels) if label in ("kind", "tool", "name")]
    for signal in Signal
}


def count_run(summary: Summary, tree: Sequence[Span]) -> dict[str, int]:
    """Return the counters of one run, by key."""
    counter = _RunCounter(summary)
    for span in tree:
        counter.add_span(span)
    return with_scores(counter.finish(), summary.scores) if summary.scores else counter.finish()


def feedback_counts(counts: Mapping[str, int], reports: Sequence[Feedback]) -> dict[str, int]:
    """Return the counters that reports of a wrong answer set. A zero clears one that they set before."""
    wrong = int(bool(reports))
    changes = {
        Signal.WRONG.key(): wrong,
        Signal.TRIAGED_ARGUMENTS.key(): len({r.span for r in reports if r.cause == "tool_argument"}),
    }
    for name, *labels in (key.split("\t") for key in counts):
        if name == Signal.CAUSE:
            changes[Signal.CAUSE.key(*labels)] = 0
        elif name == Signal.WITH_TOOL:
            changes[Signal.WITH_TOOL.key(*labels[:2], Signal.WRONG)] = wrong
    return changes | {Signal.CAUSE.key(_label(report.cause)): 1 for report in reports if report.cause}


def is_score_key(key: str) -> bool:
    return key.startswith(_SCORE_KEYS)


def with_scores(counts: Mapping[str, int], scores: Mapping[str, float]) -> dict[str, int]:
    """Return a run's counters with those of these scores, in place of any that they had."""
    own: dict[str, int] = {}
    for name in sorted(name for name in scores if abs(scores[name]) <= MAX_SCORE)[:MAX_NAMES]:
        units = round(scores[name] * SCORE_UNITS)
        amounts = (1, units, *reversed(divmod(units**2, SQUARES_SPLIT)))
        own |= {signal.key(_label(name)): n for signal, n in zip(SCORE_SIGNALS, amounts, strict=True) if n}
    result: dict[str, int] = {}
    for key, count in counts.items():
        if key.startswith(_WITH_TOOL):
            tool, version, outcome = key.split("\t", 3)[1:]
            if outcome == Signal.RUNS:
                result |= {Signal.WITH_TOOL.key(tool, version, each): own[each] for each in own}
            elif is_score_key(outcome):
                continue
        if not is_score_key(key):
            result[key] = count
    return result | own


def quoted_labels(key: str) -> list[str]:
    """Return a key's rejection kind and step, tool or score names. A run may make these from its data."""
    name, *labels = key.split("\t")
    if name == Signal.WITH_TOOL:
        return [labels[0], *labels[3:]]  # its outcome may be the key of a score
    return [labels[at] for at in _QUOTED.get(name, ())]


def labels_in(counters: Iterable[Mapping[str, int]]) -> set[str]:
    """Return all the `quoted_labels` of some counters."""
    return {label for key in set().union(*counters) for label in quoted_labels(key)} - {OTHER}


def quoted_message(key: str) -> str | None:
    """Return a key's kind of rejection if it is a message, and not a code such as `not_found`."""
    signal, *labels = key.split("\t")
    return labels[0] if signal in _KINDS and " " in labels[0] else None


def without_labels(counts: Mapping[str, int], is_erased: Callable[[str], bool]) -> dict[str, int]:
    """Return a run's counters with each erased label counted as `OTHER`.

    An erased score, and the outcomes of an erased tool, are dropped: they mean nothing in a sum with others.
    """
    result: dict[str, int] = {}
    for key, count in counts.items():
        name, *labels = key.split("\t")
        if erased := set(filter(is_erased, quoted_labels(key))):
            if name == Signal.WITH_TOOL or is_score_key(key):
                continue
            kept = (
                OTHER if at in _QUOTED[name] and label in erased else label for at, label in enumerate(labels)
            )
            key = Signal(name).key(*kept)
        is_of_runs = name in (Signal.WITH_REJECTION_KIND, Signal.WITH_RETRY)
        result[key] = 1 if is_of_runs else result.get(key, 0) + count
    return result


def _label(text: str) -> str:
    return " ".join(text.split())[:120]


@lru_cache(maxsize=4096)
def without_ids(name: str) -> str:
    """Replace ids in a name, so that `order 1041` and `order 1042` are one step."""
    return _label(_ID.sub("#", name))


def _whole(amount: float | None, unit: int = 1) -> int:
    """Round an amount to a bounded whole number, so that one absurd figure cannot overflow a sum."""
    return round(min(amount * unit, _MAX_AMOUNT)) if amount and amount > 0 and math.isfinite(amount) else 0


class _RunCounter:
    """Counts a run's spans one by one, and then its summary."""

    def __init__(self, run: Summary) -> None:
        self.run = run
        self.counts: defaultdict[str, int] = defaultdict(int)
        self.names: set[str] = set()
        self.versions: dict[str, str] = {}
        self.calls: Counter[tuple[str, str]] = Counter()
        self.turn_costs: dict[int | None, float | None] = {}
        self.failed_in: dict[str, int | None] = {}  # by tool: the turn of its last call, if that failed

    def _count(self, signal: Signal, *labels: object, amount: int = 1) -> None:
        self.counts[signal.key(*labels)] += amount

    def _mark(self, signal: Signal, *labels: object) -> None:
        """Count the run once, however often this is called."""
        self.counts[signal.key(*labels)] = 1

    def add_span(self, span: Span) -> None:
        if span.kind == "model":
            self._add_model(span)
        elif span.kind == "tool" and span.status != "paused":
            self._add_tool(span)
        elif span.kind == "step" and span.duration_s is not None:
            self._count(Signal.STEP_SECONDS, self._name(span.name), bucket_of(span.duration_s))

    def _name(self, name: str) -> str:
        name = without_ids(name)
        if len(self.names) < MAX_NAMES:
            self.names.add(name)
        return name if name in self.names else OTHER

    def _add_model(self, span: Span) -> None:
        self.turn_costs[span.turn] = span.cost
        if span.finish_reason:
            self._mark(Signal.CUT_OFF if span.finish_reason == "length" else Signal.MODEL_REFUSED)
        if span.retries:
            self._add_retries(span, _label(span.model or span.requested_model or span.name), span.cost)
        if span.tokens_in is None:
            return
        group = TURN_GROUPS[bisect_right(TURN_GROUPS, span.turn or 1) - 1]
        self._count(Signal.CONTEXT_TOKENS, group, bucket_of(span.tokens_in))
        if window := span.context_window:
            self._count(Signal.CONTEXT_WINDOW, _label(span.model or span.name), window)
            if span.tokens_in > CROWDED * window:
                self._mark(Signal.CROWDED)

    def _add_tool(self, span: Span) -> None:
        name = self._name(span.name)
        if span.duration_s is not None:
            self._count(Signal.TOOL_SECONDS, name, bucket_of(span.duration_s))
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
            self._count(Signal.REJECTED, kind, name)
            self._mark(Signal.WITH_REJECTION_KIND, kind)
        elif span.status == "error":
            self._count(Signal.ERRORED, name)
            self.failed_in[name] = span.turn

    def _add_retries(self, span: Span, name: str, cost: float | None) -> None:
        self._mark(Signal.WITH_RETRY, name)
        self._count(Signal.RETRIES, name, amount=_whole(span.retries))
        self._count(Signal.RETRY_NANODOLLARS, name, amount=_whole(cost, NANO))
        self._count(Signal.RETRY_MS, name, amount=_whole(span.duration_s, 1000))

    def finish(self) -> dict[str, int]:
        run, outcomes = self.run, _outcomes(self.run)
        amounts = outcomes | {
            Signal.FAILED: int(run.failed),
            Signal.LOOPED: int(max(self.calls.values(), default=0) >= LOOP_CALLS),
            Signal.TOOL_CALLS: run.tool_calls,
            Signal.TOOL_ERRORS: run.tool_errors,
            Signal.REJECTIONS: run.rejections,
            Signal.IRREVERSIBLE: run.irreversible,
            Signal.TOKENS_IN: _whole(run.tokens_in),
            Signal.TOKENS_CACHED: _whole(run.tokens_cached),
            Signal.TOKENS_OUT: _whole(run.tokens_out),
            Signal.NANODOLLARS: _whole(run.cost, NANO),
            Signal.UNPRICED: int(run.cost is None and run.turns > 0),
        }
        self.counts.update({signal.key(): amount for signal, amount in amounts.items() if amount})
        self._mark(Signal.STOP, run.stop)
        self._mark(Signal.STEPS, run.steps)
        self._mark(Signal.TURNS, run.turns)
        if run.cost is not None:
            self._mark(Signal.COST, bucket_of(run.cost))
            self._mark(Signal.COST_BAND, band_of(run.cost))
        for name, version in self.versions.items():
            for outcome, amount in outcomes.items():
                self._count(Signal.WITH_TOOL, name, _label(version), outcome, amount=amount)
        return {key: count for key, count in self.counts.items() if count}


def _outcomes(run: Summary) -> dict[Signal, int]:
    bucket = bucket_of(run.cost) if run.cost else 0
    return {
        Signal.RUNS: 1,
        Signal.STARTED: (run.started_at - EPOCH) // MILLISECOND if run.started_at else 0,
        Signal.UNDATED: int(run.started_at is None),
        Signal.FORCED: int(run.stop in BRAKES),
        Signal.WITH_REJECTION: int(run.rejections > 0),
        Signal.COST_LOG: bucket,
        Signal.COST_LOG_SQUARES: bucket * bucket,
        Signal.COSTLESS: int(not run.cost),
    }
