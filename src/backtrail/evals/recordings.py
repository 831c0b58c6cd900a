"""Converts a case to the recording that a replay takes, and a replay's outcome to what a case checks."""

from collections.abc import Iterator
from typing import Literal

from msgspec import UNSET

from backtrail.evals.case import DIGEST_KEY, Case, CaseReply, as_recorded
from backtrail.evals.trajectory import Trajectory, least_scores
from backtrail.replay.recording import Outcome, RecordedCall, Recording, usage_of
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Failure, Rejection
from backtrail.trace.times import parse_time
from backtrail.trace.values import encode

_NO_RUN = "0" * 31 + "1"


def recording_of(case: Case) -> Recording:
    return Recording(
        run=case.run or _NO_RUN,
        agent=case.agent,
        started_at=parse_time(case.at) if case.at else None,
        input=None if case.input is UNSET else encode(case.input),
        calls=[*(_call("tool", each) for each in case.tools), *(_call("model", each) for each in case.model)],
        instrumented=case.instrumented,
        wait_s=case.wait_s,
        state=[_call("tool", each) for each in case.state],
        hash_secrets=[DIGEST_KEY],
    )


def _call(kind: Literal["tool", "model"], reply: CaseReply) -> RecordedCall:
    return RecordedCall(
        kind=kind,
        name=reply.name,
        input=None if reply.arguments is None else as_recorded(reply.arguments),
        input_hash=reply.request,
        output=None if reply.reply is UNSET else encode(reply.reply),
        request=encode({"types": reply.types}) if reply.types else None,
        error=Failure(reply.error.type, reply.error.message) if reply.error else None,
        rejection=Rejection(reply.rejected.kind, reply.rejected.reason) if reply.rejected else None,
        status="cancelled" if reply.cancelled else "ok",
        repeatable=reply.repeat,
        step=reply.step,
        usage={str(field): amount for field, amount in reply.usage.items()},
        not_kept=reply.missing if reply.reply is UNSET else None,
    )


def call_of(span: RawSpan) -> RecordedCall:
    given, output, request = (
        each if isinstance(each, bytes) else None for each in (span.input, span.output, span.request)
    )
    return RecordedCall(
        kind="model" if span.kind == "model" else "tool",
        name=span.name,
        input=given,
        messages=span.input if isinstance(span.input, list) else None,
        output=output,
        request=request,
        error=span.error,
        rejection=span.rejection,
        status=span.status,
        usage=usage_of(span),
    )


def trajectory_in(outcome: Outcome) -> Trajectory:
    spans = list(top_level_calls(outcome.spans))
    return Trajectory(
        calls=[call_of(span) for span in spans if span.kind == "tool"],
        turns=sum(span.kind == "model" for span in spans),
        stop=outcome.stop,
        scores=least_scores(outcome.spans),
    )


def top_level_calls(spans: list[RawSpan]) -> Iterator[RawSpan]:
    """Yield the calls that were not made inside another. Those recur only when the outer one runs live."""
    inside: set[str | None] = set()
    for span in spans:
        # OpenTelemetry only repeats the calls that a replay intercepts.
        is_call = span.kind in ("tool", "model") and span.instrumentation != "otel"
        if is_call and span.parent not in inside:
            yield span
        if is_call or span.parent in inside:
            inside.add(span.id)
