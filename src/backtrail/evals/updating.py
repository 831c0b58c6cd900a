"""`eval update`: records the replies of a case's read tools again, from live calls."""

import difflib
import re
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from backtrail.errors import BacktrailError
from backtrail.evals.anonymize.anonymizer import Anonymizer
from backtrail.evals.case import Case, CaseReply, ExpectedStep, blank
from backtrail.evals.checks import holds_subset
from backtrail.evals.drafting import reply_of
from backtrail.evals.files import CaseFile, format_case, parse_case
from backtrail.evals.recordings import call_of, top_level_calls
from backtrail.evals.running import Plan, play_with_code, run_cases
from backtrail.evals.yaml_text import write_yaml
from backtrail.llm.messages import as_text
from backtrail.replay.recording import Experiment, Outcome
from backtrail.trace.raw import RawSpan
from backtrail.workspace import Workspace

_SECTIONS = ("expect", "tools", "model")
_REPLY_FIELDS = ("reply", "error", "rejected", "cancelled", "missing", "types")


class CaseUpdate(Struct, kw_only=True):
    name: str
    file: str
    diff: str = ""  # empty if nothing changed
    passed: bool = False  # on its recorded replies, after the update
    why: list[str] = []
    name_like: list[str] = []  # new text that may be a name, though nothing detected it
    warnings: list[str] = []


def prepare_updates(
    workspace: Workspace, cases: Sequence[CaseFile], plan: Plan
) -> list[tuple[CaseUpdate, str]]:
    """Return each case's update and new text. Nothing is written."""
    live = structs.replace(plan, experiment=structs.replace(plan.experiment, live_reads=True))
    updates = {each.name: (CaseUpdate(name=each.name, file=str(each.file)), "") for each in cases}
    for each in cases:
        if each.case.conversation:
            updates[each.name][0].warnings.append("It has no code, so its tools cannot be run.")
    updated = []
    for each, outcome in play_with_code(
        [c for c in cases if not c.case.conversation], live, workspace.settings
    ):
        update = updates[each.name][0]
        case = _Updater(workspace, each.case, outcome, update).updated()
        updates[each.name] = update, _new_text(each, case, update)
        updated.append(each._replace(case=case))
    offline = structs.replace(plan, experiment=Experiment(timeout_s=plan.experiment.timeout_s))
    for result in run_cases(updated, offline, workspace.settings):
        update = updates[result.name][0]
        update.passed, update.why = result.passed, result.why
    return list(updates.values())


class _Updater:
    def __init__(self, workspace: Workspace, case: Case, outcome: Outcome, update: CaseUpdate) -> None:
        self._old, self._case = case, deepcopy(case)
        self._outcome = outcome
        self._update = update
        self._anonymizer = _anonymizer(workspace, case, outcome)
        self._unused = [index for index in range(len(case.tools)) if index not in outcome.matches.values()]

    def updated(self) -> Case:
        outcome, case, live = self._outcome, self._case, set(self._outcome.live)
        spans = [
            span for span in top_level_calls(outcome.spans) if span.id in live and span.status != "cancelled"
        ]
        turns = []
        for span in spans:
            if span.kind == "tool":
                self._record_read(span)
            else:
                turns.append(reply_of(call_of(outcome.restored(span)), self._anonymizer))
        if outcome.divergence or any(turn.error for turn in turns):
            self._update.warnings.append(
                "The agent did not run to its end, so only the reads so far are new."
            )
        elif turns:
            case.model = turns
        if not spans:
            self._update.warnings.append(
                'No tool ran live. Declare read tools with effect="read", or in [tools].'
            )
        if frozen := [each.name for each in case.state if each.reply and not each.name.startswith("mcp.")]:
            self._update.warnings.append(
                f"The conversation that it starts from ({frozen[0]}) is not read again, since the storage "
                "has moved on. To correct an earlier turn, edit its text under `state`."
            )
        known = set(self._anonymizer.remaining_names([as_text(self._old)]))
        self._update.name_like = [
            n for n in self._anonymizer.remaining_names([as_text(case)]) if n not in known
        ]
        return case

    def _record_read(self, span: RawSpan) -> None:
        """Replace the entry that answered this call, else an unused one of that tool, else add one."""
        tools, new = self._case.tools, reply_of(call_of(span), self._anonymizer)
        if span.confidential:
            new = CaseReply(name=new.name, reply=blank("confidential"))
        matched = self._outcome.matches.get(span.id)
        index = (
            next((i for i in self._unused if tools[i].name == new.name), None) if matched is None else matched
        )
        if new.error and (index is None or not tools[index].error):
            self._update.warnings.append(f"{new.name} failed with {new.error.type}, which is not recorded.")
        elif index is None:
            tools.append(new)
        else:
            changed = {field: getattr(new, field) for field in _REPLY_FIELDS}
            if matched is None:
                self._unused.remove(index)
                self._expect_new_arguments(tools[index], new)
                changed["arguments"] = new.arguments
            tools[index] = structs.replace(tools[index], **changed)

    def _expect_new_arguments(self, old: CaseReply, new: CaseReply) -> None:
        """Update an expectation that repeats the recorded call. One written by hand stays."""
        for step in (self._case.expect and self._case.expect.tools) or ():
            is_same_call = isinstance(step, ExpectedStep) and (step.name, step.arguments) == (
                old.name,
                old.arguments,
            )
            if (
                is_same_call
                and isinstance(step, ExpectedStep)
                and not holds_subset(step.arguments, new.arguments)
            ):
                step.arguments = new.arguments
                return


def _anonymizer(workspace: Workspace, case: Case, outcome: Outcome) -> Anonymizer:
    """Make an anonymizer that keeps what the case holds already, since those are stand-ins."""
    keys = tuple(dict.fromkeys(key for span in outcome.spans for key in span.mask))
    secret = workspace.keys.hash_secret
    anonymizer = Anonymizer(workspace.masker, secret, case.run or "", keys, public=as_text(case))
    for call in map(call_of, top_level_calls(outcome.spans)):
        for value in (*(call.messages or [call.input or b""]), call.output):
            anonymizer.learn(value)
        if call.failure:
            anonymizer.learn_error(call.failure)
    anonymizer.finish_learning(outcome.spans[0].sensitive or (), (), ())
    return anonymizer


def _new_text(each: CaseFile, case: Case, update: CaseUpdate) -> str:
    """Rewrite only the sections that changed, so that comments elsewhere stay."""
    if case == each.case:
        return ""
    text = old = Path(each.file).read_text(encoding="utf-8-sig", errors="replace")
    before, after = msgspec.to_builtins(each.case), msgspec.to_builtins(case)
    for name in _SECTIONS:
        if before.get(name) != after.get(name):
            section = write_yaml({name: after[name]})
            found = re.search(rf"^{name}:.*\n?(?:(?:#.*\n|\n)*[ -].*\n?)*", text, re.MULTILINE)
            text = (
                text[: found.start()] + section + text[found.end() :]
                if found
                else f"{text.rstrip()}\n{section}"
            )
    try:
        is_right = parse_case(text.encode(), update.file) == case
    except BacktrailError:
        is_right = False
    if not is_right:  # it is laid out in some other way
        text = format_case(case, [])
        parse_case(text.encode(), update.file)
    lines = (each.splitlines(keepends=True) for each in (old, text))
    update.diff = "".join(difflib.unified_diff(next(lines), next(lines), update.file, update.file))
    return text
