"""Reads `[[checks]]`, and applies one check to one stored run."""

import re
from contextlib import suppress
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from backtrail.api.query import run_query
from backtrail.api.whole_values import whole_value
from backtrail.errors import BacktrailError
from backtrail.evals.case import CaseSection, Check, Expect
from backtrail.evals.checks import Checker
from backtrail.evals.judge import Judge, Undecided
from backtrail.evals.report_values import AlreadyMasked
from backtrail.evals.trajectory import Trajectory, least_scores, mismatches
from backtrail.render.conversation import conversation_of
from backtrail.replay.recording import RecordedCall
from backtrail.retention.policy import in_sample
from backtrail.settings import FILE_NAME, Share
from backtrail.trace.records import Assessment, Feedback, Span, Summary, Value
from backtrail.trace.times import now
from backtrail.trace.values import encode
from backtrail.workspace import Workspace

_RESULT_KEYS = frozenset(Check.__struct_encode_fields__)
_MOST_OPENED = 20  # whole values of one run, each of which is audited


class StoredCheck(CaseSection, kw_only=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,60}\Z")]  # also that of its score
    where: str = ""
    sample: Share = 1.0
    expect: Expect

    @property
    def asks_judge(self) -> bool:
        return any(check.kind == "judge" for check in self.expect.result)

    @property
    def definition(self) -> str:
        return blake2b(encode(msgspec.to_builtins(self.expect)), digest_size=6).hexdigest()

    def samples(self, run: str) -> bool:
        return in_sample(f"{self.name} {run}", self.sample)


def read_checks(workspace: Workspace) -> list[StoredCheck]:
    """Return the checks in the settings. Raises `BacktrailError` if one is wrong."""
    checks: dict[str, StoredCheck] = {}
    for place, table in enumerate(workspace.settings.checks, 1):
        try:
            check = _read_check(table)
            run_query(workspace, {"where": check.where})
            if checks.setdefault(check.name, check) is not check:
                raise BacktrailError("Another check has the same name")
            if check.asks_judge and not workspace.settings.judge.model:
                raise BacktrailError("It needs a `model` under [judge]")
        except (BacktrailError, msgspec.ValidationError) as error:
            why = re.sub(
                r"\$\.(expect(\.result\[0\])?\.?)?| - at `\$\.expect(\.result\[0\])?`", "", str(error)
            )
            raise BacktrailError(
                f"The check {table.get('name') or place} under [[checks]] is wrong: {why.rstrip('.')}. "
                f"Correct it in {workspace.settings.project / FILE_NAME}; docs/checks.md has examples."
            ) from error
    return list(checks.values())


def _read_check(table: dict[str, Any]) -> StoredCheck:
    own = {key: table[key] for key in table.keys() & {"name", "where", "sample"}}
    result = {key: table[key] for key in table.keys() & _RESULT_KEYS}
    expect = {key: table[key] for key in table.keys() - own.keys() - result.keys()}
    if result and "result" in expect:
        raise BacktrailError("Give either one check or a `result` list")
    check = msgspec.convert(own | {"expect": expect | ({"result": [result]} if result else {})}, StoredCheck)
    if check.expect.is_empty:
        raise BacktrailError("It checks nothing. Give it a key such as contains, pattern, tools or judge")
    return check


class CheckedRun:
    """A stored run as checks see it. It is masked, and what was cut is opened from the vault."""

    def __init__(self, workspace: Workspace, run: Summary, tree: list[Span]) -> None:
        self._workspace, self._run, self._tree = workspace, run, tree
        self._tools = [span for span in tree if span.kind == "tool" and span.status != "paused"]
        self._opened = 0

    def assess(self, check: StoredCheck, judge: Judge) -> Feedback:
        """Return the result: 1, 0 with the reason, or unknown with the reason."""
        value: float | None
        try:
            reason = self._failure(check, judge)
            value = float(reason is None)
        except Undecided as why:
            value, reason = None, str(why)
        result = Assessment(check.name, value, definition=check.definition)
        return Feedback(id="", run=self._run.id, verdict="check", comment=reason, at=now(), assessment=result)

    def _failure(self, check: StoredCheck, judge: Judge) -> str | None:
        run, expect, report = self._run, check.expect, AlreadyMasked()
        if run.lost and (expect.tools is not None or expect.forbidden):
            raise Undecided("some of the run's spans were lost")
        scores = run.scores | least_scores(self._tree)
        if missing := expect.least_score.keys() - scores.keys():
            raise Undecided(f"the run has no score {min(missing)}")
        calls = [self._call(span) for span in self._tools]
        trajectory = Trajectory(calls=calls, turns=run.turns, stop=run.stop, scores=scores)
        if mismatch := next(mismatches(expect, trajectory, report), None):
            return mismatch
        if not expect.result:
            return None
        result = self._result
        given = self._given if check.asks_judge else None
        seen = self._calls_with_replies if check.asks_judge else calls
        checker = Checker(given, seen, report, judge, self._workspace.settings.project)
        return next(filter(None, (checker.decide(each, result) for each in expect.result)), None)

    @cached_property
    def _result(self) -> Any:
        """What the run returned or, if its source does not say, the agent's last words."""
        root = self._tree[0]
        made = root.output if root.kind == "run" else None
        if made and made.preview != ("" if made.history else "null"):
            span, part, shown, is_cut = root.id, "text" if made.history else "output", _shown(made), made.cut
        elif answers := [line for line in conversation_of(self._tree) if line.role == "agent"]:
            span, part, shown, is_cut = answers[-1].span, answers[-1].part, answers[-1].text, answers[-1].cut
        else:
            raise Undecided("the run has no recorded answer")
        if not is_cut:
            return shown
        try:
            return whole_value(self._workspace, self._run.id, span, part or "output").value
        except BacktrailError as error:
            raise Undecided("the answer was cut, and its whole value cannot be opened here") from error

    @cached_property
    def _given(self) -> Any:
        said = [line for line in conversation_of(self._tree) if line.role != "tool"]
        if sum(line.role == "user" for line in said) > 1 or not (given := self._tree[0].input):
            return [{"role": line.role, "text": line.text} for line in said]
        return _shown(given)

    @cached_property
    def _calls_with_replies(self) -> list[RecordedCall]:
        sources = (span for span in self._tree if span.kind == "tool" or span.purpose == "retriever")
        return [self._call(span, self._reply(span)) for span in sources]

    def _reply(self, span: Span) -> Any:
        if not (span.output and span.output.cut):
            return span.output and _shown(span.output)
        if self._opened < _MOST_OPENED:
            self._opened += 1
            with suppress(BacktrailError):
                return whole_value(self._workspace, self._run.id, span.id).value
        return f"{span.output.text} [cut: the whole reply had {span.output.size:,} bytes]"

    def _call(self, span: Span, reply: Any = None) -> RecordedCall:
        return RecordedCall(
            kind="tool",
            name=span.name,
            input=encode(_shown(span.input)) if span.input else None,
            output=encode(reply),
            error=span.error,
            rejection=span.rejection,
            status=span.status,
        )


def _shown(value: Value) -> Any:
    """Return a preview as the value that it shows. Only a string's size exceeds its text, by the quotes."""
    if len(value.preview.encode()) == value.size or value.data is not None:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(value.preview)
    return value.text
