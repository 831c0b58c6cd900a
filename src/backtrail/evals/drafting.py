"""Drafts a case from a stored run. Every text that goes into it passes through the `Anonymizer`."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from msgspec import UNSET, Struct

from backtrail.errors import BacktrailError
from backtrail.evals.anonymize.anonymizer import Anonymizer
from backtrail.evals.case import Case, CaseReply, Check, Expect, ExpectedStep, Raised, Refusal, blank
from backtrail.evals.checks import contains
from backtrail.evals.trajectory import least_scores
from backtrail.replay.original import Original
from backtrail.replay.recording import RecordedCall
from backtrail.trace.records import Span


class Draft(Struct):
    """A case that expects nothing yet."""

    case: Case
    result: Any  # as it was, right or wrong; UNSET if it was not kept


def draft_with_code(original: Original, anonymizer: Anonymizer) -> Draft:
    recording, root = original.recording(), original.tree[0]
    case = bare_case(original, anonymizer)
    if recording.input not in (None, b"{}"):
        case.input = anonymizer.given(recording.input or b"")
    case.instrumented, case.wait_s = recording.instrumented, recording.wait_s or 0  # 0.0 would be written
    case.state = [reply_of(state, anonymizer) for state in recording.state]
    for call in recording.calls:
        if not call.nested:
            (case.tools if call.kind == "tool" else case.model).append(reply_of(call, anonymizer))
    output = original.whole(root.output)
    return Draft(case, UNSET if output is None else anonymizer.made(output))


def bare_case(original: Original, anonymizer: Anonymizer) -> Case:
    run = original.run
    if run.stop == "running":
        raise BacktrailError(f"{run.name} is still running. Add it once it has ended.")
    return Case(backtrail_case=1, agent=anonymizer.text(run.agent), run=run.id, at=time_text(run.started_at))


def time_text(moment: datetime | None) -> str | None:
    return moment.isoformat().replace("+00:00", "Z") if moment else None


def reply_of(call: RecordedCall, anonymizer: Anonymizer) -> CaseReply:
    reply = CaseReply(name=anonymizer.text(call.name), cancelled=call.status == "cancelled")
    if call.kind == "tool":
        sent = anonymizer.made(call.input) if call.input else None
        reply.arguments = sent if type(sent) is dict else None
        types = anonymizer.given(call.request).get("types", []) if call.request else []
        reply.types = [(name, paths) for name, paths in types]
    else:
        reply.step = call.step and anonymizer.text(call.step)
        reply.request = anonymizer.digest(call)
        reply.usage = call.usage  # type: ignore[assignment]
    if call.rejection:
        reply.rejected = Refusal(
            kind=anonymizer.text(call.rejection.kind), reason=anonymizer.text(call.rejection.reason)
        )
    elif call.error:
        reply.error = Raised(
            type=anonymizer.text(call.error.type), message=anonymizer.text(call.error.message)
        )
    if call.output is not None:
        reply.reply = anonymizer.given(call.output)
    elif call.not_kept and "confidential" in call.not_kept:
        reply.reply = blank("confidential")
    else:
        reply.missing = call.not_kept
    return reply


def expectation(original: Original, draft: Draft, anonymizer: Anonymizer, texts: Sequence[str]) -> Expect:
    """Return what the case expects.

    The run sets the standard only if it answered, nobody marked it wrong, and its result holds the `texts`.
    """
    run, case = original.run, draft.case
    checks = [Check(contains=text) for text in texts]
    met = draft.result is not UNSET and all(contains(draft.result, text) for text in texts)
    if run.failed or run.stop != "answered" or (texts and not met):
        # A conversation is played to its recorded end, so how it stopped would be a check that cannot fail.
        stopped_badly = run.stop != "answered" and not (case.conversation or run.wrong)
        return Expect(result=checks, stop="answered" if texts or stopped_badly else None)
    scores = {} if case.conversation else least_scores(original.tree)
    return Expect(
        result=checks or ([] if draft.result is UNSET else [Check(exact=draft.result)]),
        tools=list(_steps(case.tools)),
        order="any" if _has_parallel_calls(original.tree) else "exact",
        most_turns=len(case.model) or None,
        stop="answered",
        least_score={anonymizer.text(name): score for name, score in scores.items()},
    )


def _steps(replies: Sequence[CaseReply]) -> Iterator[ExpectedStep | str]:
    """Yield the expected calls. A failed call that the agent then corrected is not expected again."""
    last_good = {reply.name: index for index, reply in enumerate(replies) if not _failed(reply)}
    for index, reply in enumerate(replies):
        if not (_failed(reply) and index < last_good.get(reply.name, -1)):
            yield ExpectedStep(name=reply.name, arguments=reply.arguments) if reply.arguments else reply.name


def _failed(reply: CaseReply) -> bool:
    return bool(reply.rejected or reply.error or reply.cancelled)


def _has_parallel_calls(tree: list[Span]) -> bool:
    tools = (span for span in tree if span.kind == "tool")
    times = sorted(
        (span.started_at, timedelta(seconds=span.duration_s or 0)) for span in tools if span.started_at
    )
    overlap = any(start + length > later for (start, length), (later, _) in pairwise(times))
    return overlap or any(len(span.asks or ()) > 1 for span in tree)
