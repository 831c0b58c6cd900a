"""Rules about versions."""

from collections.abc import Iterator

from backtrail.diagnosis.rules.context import Evidence, RuleContext
from backtrail.diagnosis.run_tree import RunTree
from backtrail.metrics.results import Change
from backtrail.metrics.versions import VersionedPart, is_successor, versions_of
from backtrail.render.formatting import listed
from backtrail.trace.records import Span


def _versions(recorded: RunTree) -> dict[VersionedPart, str]:
    run = recorded.run
    tools = {VersionedPart("tool", span.name): span.version for span in recorded.tools if span.version}
    return versions_of(run.version, run.models, run.prompts) | tools


def _changes(before: RunTree, after: RunTree) -> Iterator[Change]:
    old = _versions(before)
    for part, version in _versions(after).items():
        if part in old and is_successor(old[part], version):
            yield Change(*part, old[part], version)


def brought_by(case: RuleContext, span: Span, good: RunTree) -> str:
    """Return the changes since that good run which could alter this call's arguments."""
    subjects = ("code", "model", "prompt") if span.turn else ("code",)
    return listed([str(change) for change in _changes(good, case) if change.subject in subjects])


def changed_version(case: RuleContext) -> Iterator[Evidence]:
    """Suspect a version that differs from that of the last good run which had the same part."""
    settled: set[VersionedPart] = set()
    for good in filter(case.follows, case.good):
        for change in _changes(good, case):
            if VersionedPart(change.subject, change.name) not in settled:
                cause = {"tool": "missing_data", "code": "tool_argument"}.get(change.subject, "model")
                reason = f"{change} is new since the last good run"
                weight = 0.2 if change.subject == "code" else 0.4
                yield Evidence(_first_use(case, change), "changed_version", weight, reason, cause)
        settled.update(_versions(good))


def _first_use(case: RuleContext, change: Change) -> Span:
    uses = {
        "code": iter(()),
        "tool": (span for span in case.tools if span.name == change.name),
        "prompt": (span for span in case.tree if span.prompt == change.name),
        "model": (
            turn
            for turn in case.turns
            if (turn.model or turn.requested_model or "") not in change.before.split()
        ),
    }
    return next(uses[change.subject], case.tree[0])
