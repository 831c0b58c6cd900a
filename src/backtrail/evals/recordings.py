"""A case as a replay takes it, and a replay's outcome as a case judges it."""

from collections.abc import Iterator
from typing import Literal

from msgspec import UNSET

from backtrail.evals.case import BLANK, Case, CaseReply, as_recorded
from backtrail.evals.trajectory import Trajectory, TrajectoryCall, least_scores
from backtrail.processing.parsed_values import ValueParser
from backtrail.replay.recording import Outcome, RecordedCall, Recording
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Failure, Rejection
from backtrail.trace.times import parse_time
from backtrail.trace.values import decode, encode

_NO_SECRET = b"a case holds only stand-ins"
_NO_RUN = "0" * 31 + "1"


def request_digest(request: object) -> str | None:
    """Of a request with its stand-ins. None where a part of it is blank, and so cannot be foreseen."""
    sent = encode(request)
    return None if BLANK.search(sent) else ValueParser(_NO_SECRET).whole(sent, (), context=True).hash.hex()


def recording_of(case: Case) -> Recording:
    return Recording(
        run=case.run or _NO_RUN,
        agent=case.agent,
        started_at=parse_time(case.at) if case.at else None,
        input=None if case.input is UNSET else encode(case.input),
        calls=[*(_call("tool", each) for each in case.tools), *(_call("model", each) for each in case.model)],
        instrumented=case.instrumented,
        state=[_call("tool", each) for each in case.state],
        hash_secrets=[_NO_SECRET],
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


def nearest_of(call: RecordedCall | None) -> TrajectoryCall | None:
    return TrajectoryCall(call.name, decode(call.input or b"{}")) if call else None


def trajectory_in(outcome: Outcome) -> Trajectory:
    root, divergence, calls = outcome.spans[0], outcome.divergence, list(_own_calls(outcome.spans))
    conduct = Trajectory(
        result=decode(outcome.output or b"null"),
        calls=[_made(span) for span in calls if span.kind == "tool"],
        turns=sum(span.kind == "model" for span in calls),
        stop=outcome.stop,
        scores=least_scores(outcome.spans),
        error=root.error and f"{root.error.type}: {root.error.message}",
        stale_turns=len(outcome.changed_requests),
        notes=[*outcome.notes, *(f"Refused: {what}" for what in outcome.refusals)],
        seconds=root.duration_s or 0,
        cost=outcome.cost,
        version=root.info and root.info.version,
    )
    if divergence:
        conduct.broke_off = divergence.what
        last = next((span for span in outcome.spans if span.id == divergence.span), None)
        if last and divergence.why == "not_kept":
            conduct.broke_off = f"the case lacks the reply of {last.name}; write one under `reply`"
        elif last and last.kind == "model":
            conduct.broke_off += "; ask the model live with --model or --live-model"
        elif last:
            conduct.broke_off += "; add one to the case, or try --live-reads"
            conduct.unanswered, conduct.nearest = _made(last), nearest_of(divergence.nearest)
    return conduct


def _made(span: RawSpan) -> TrajectoryCall:
    return TrajectoryCall(
        span.name, decode(span.input) if isinstance(span.input, bytes) else {}, span.status != "ok"
    )


def _own_calls(spans: list[RawSpan]) -> Iterator[RawSpan]:
    """Not those made inside another call, which recur only when that one runs live."""
    inside: set[str | None] = set()
    for span in spans:
        # OpenTelemetry only repeats the calls that a replay intercepts.
        is_call = span.kind in ("tool", "model") and span.instrumentation != "otel"
        if is_call and span.parent not in inside:
            yield span
        if is_call or span.parent in inside:
            inside.add(span.id)
