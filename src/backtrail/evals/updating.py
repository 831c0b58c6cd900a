"""`eval update`: records a case's reads and the earlier turns of its conversation again, from live calls."""

import re
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from backtrail.errors import BacktrailError
from backtrail.evals.anonymize.anonymizer import Anonymizer
from backtrail.evals.anonymize.generators import NO_SHAPE
from backtrail.evals.case import Case, CaseReply, ExpectedStep, blank
from backtrail.evals.case_diff import describe_changes, turn_text
from backtrail.evals.checks import holds_subset
from backtrail.evals.drafting import reply_of
from backtrail.evals.earlier_runs import as_case, conversation_in, recording_to_update, whole_conversation
from backtrail.evals.files import CaseFile, format_case, parse_case
from backtrail.evals.recordings import call_of, recording_of, top_level_calls
from backtrail.evals.report_values import ReportMasker
from backtrail.evals.running import Plan, describe_divergence, play_with_code, run_cases
from backtrail.evals.yaml_text import write_yaml
from backtrail.integrations.framework_run import CONVERSATION_STATES, LANGGRAPH_STORE
from backtrail.llm.messages import as_text
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.replay.earlier_turns import (
    Replacements,
    has_answers,
    questions_in,
    replacements_in,
    with_new_turns,
)
from backtrail.replay.fresh_values import without_times_and_ids
from backtrail.replay.recording import Experiment, Outcome, RecordedCall, Recording
from backtrail.trace.paths import leaves
from backtrail.trace.raw import RawSpan
from backtrail.trace.values import canonical, decode, encode
from backtrail.workspace import Workspace

_SECTIONS = ("input", "expect", "tools", "model", "state", "earlier")
_REPLY_FIELDS = ("reply", "error", "rejected", "cancelled", "missing", "types")
_NO_EARLIER_RUNS = (
    "Its earlier turns stay as they are, because the case does not hold their runs. `eval add` keeps those "
    "runs if they have the same session and are still in the vault. You can also edit the turns by hand."
)
_OLD_ANSWERS = "An earlier turn got new data, but keeps its recorded answer. --live-model asks for a new one."


class CaseUpdate(Struct, kw_only=True):
    name: str
    file: str
    diff: str = ""  # empty if nothing changed
    passed: bool = False  # on its recorded replies, after the update
    why: list[str] = []
    name_like: list[str] = []  # new text that may be a name, though nothing detected it
    warnings: list[str] = []

    def warn(self, warning: str) -> None:
        self.warnings += [] if warning in self.warnings else [warning]


def prepare_updates(
    workspace: Workspace, cases: Sequence[CaseFile], plan: Plan
) -> list[tuple[CaseUpdate, str]]:
    """Return each case's update and new text. Nothing is written."""
    live = structs.replace(plan, experiment=structs.replace(plan.experiment, live_reads=True))
    updates = {each.name: CaseUpdate(name=each.name, file=str(each.file)) for each in cases}
    new = {each.name: each._replace(case=deepcopy(each.case)) for each in cases if not each.case.conversation}
    for each in cases:
        if each.case.conversation:
            updates[each.name].warn("It has no code, so its tools cannot be run.")
        elif not each.case.earlier and has_answers(_given_conversation(each.case)):
            updates[each.name].warn(_NO_EARLIER_RUNS)
    conversation, own = (
        partial(_without_live_lookups, workspace.masker, make)
        for make in (whole_conversation, recording_to_update)
    )
    continued = [each for each in new.values() if each.case.earlier]
    for each, outcome in play_with_code(continued, live, workspace.settings, conversation):
        _Updater(workspace, each.case, outcome, updates[each.name]).earlier_turns(plan.experiment)
    for each, outcome in play_with_code(list(new.values()), live, workspace.settings, own):
        _Updater(workspace, each.case, outcome, updates[each.name]).own_calls()
    offline = structs.replace(plan, experiment=Experiment(timeout_s=plan.experiment.timeout_s))
    for result in run_cases(list(new.values()), offline, workspace.settings):
        updates[result.name].passed, updates[result.name].why = result.passed, result.why
    return [
        (updates[each.name], _new_text(each, new.get(each.name, each).case, updates[each.name]))
        for each in cases
    ]


def _without_live_lookups(masker: Masker, make: Callable[[Case], Recording], case: Case) -> Recording:
    """Keep the reply of each call about a stand-in. A live read would find nobody, or somebody else."""
    recording = make(case)
    for each in (recording, *recording.earlier) if case.run else ():
        for call in (*each.calls, *each.state):
            call.never_live |= call.kind == "tool" and _is_about_a_person(masker, call.input)
    return recording


def _is_about_a_person(masker: Masker, arguments: bytes | None) -> bool:
    """Tell whether a whole argument is a personal value. A search that only mentions one is not."""
    if not arguments:
        return False
    values = {value for _, value in leaves(decode(arguments)) if type(value) is str}
    found = masker.found(masker.scan(arguments), KnownValues())
    return any(each.text in values and each.kind not in NO_SHAPE for each in found)


class _Updater:
    """Writes what one play of a case found into that case."""

    def __init__(self, workspace: Workspace, case: Case, outcome: Outcome, update: CaseUpdate) -> None:
        self._case, self._old_text = case, as_text(case)
        self._outcome, self._masker = outcome, workspace.masker
        self._update, self._privacy = update, workspace.settings.privacy
        self._anonymizer = _anonymizer(workspace, case, outcome)

    def own_calls(self) -> None:
        case, outcome = self._case, self._outcome
        failure = outcome.live_model_failure
        why = f"the live model call failed with {failure.type}" if failure else None
        if outcome.divergence:
            report = ReportMasker(case, self._privacy)
            why = "; ".join(describe_divergence(case, outcome, outcome.divergence, report))
        if why:
            self._update.warn(f"The agent did not run to its end, so only its reads are new: {why}")
        self._record(case, outcome)
        self._note_names()

    def earlier_turns(self, experiment: Experiment) -> None:
        case, outcome = self._case, self._outcome
        if why := self._why_unfinished():
            return self._update.warn(f"Its earlier turns stay as they are, because {why}.")
        before = deepcopy(case.earlier)
        turns: list[Replacements] = []
        for earlier, played in zip(case.earlier, outcome.earlier, strict=True):
            run = as_case(earlier, case)
            _put_turns(run, turns)
            found = replacements_in(recording_of(run), played)
            self._record(run, played)
            turns.append([(old, self._anonymizer.given(encode(new))) for old, new in found])
            earlier.input, earlier.tools, earlier.state = run.input, run.tools, run.state
            if list(map(turn_text, run.model)) != list(map(turn_text, earlier.model)):
                earlier.model = [structs.replace(turn, request=None) for turn in run.model]
        is_new = case.earlier != before
        if is_new and not experiment.asks_model:
            self._update.warn(_OLD_ANSWERS)
        _put_turns(case, turns)
        if is_new or outcome.changed_requests:
            self._take_state()
        return self._note_names()

    def _why_unfinished(self) -> str | None:
        outcome = self._outcome
        if len(outcome.earlier) < len(self._case.earlier):
            what = outcome.divergence.what if outcome.divergence else "the agent stopped"
            return self._anonymizer.text(f"in earlier run {len(outcome.earlier) + 1}, {what}")
        for number, played in enumerate(outcome.earlier, 1):
            if failure := played.live_model_failure or (played.spans[0].error if outcome.refusals else None):
                return f"earlier run {number} failed with {failure.type}"
        return None

    def _take_state(self) -> None:
        """Take the state that the earlier runs left, unless it is that of another conversation.

        It is if the application trims its history, or if a run of the conversation was not recorded.
        """
        old = [each for each in self._case.state if each.name in CONVERSATION_STATES]
        new = [reply_of(call, self._anonymizer) for call in _states(self._outcome)]
        was, now = ([each.reply or None for each in states] for states in (old, new))
        if _differ(was, now) and questions_in(was) == questions_in(now):
            self._case.state = [each for each in self._case.state if each not in old] + new

    def _record(self, case: Case, outcome: Outcome) -> None:
        """Write the live replies into the case, or into one of its earlier runs."""
        live = set(outcome.live)
        unused = [index for index in range(len(case.tools)) if index not in outcome.matches.values()]
        turns = []
        for span in top_level_calls(outcome.spans):
            if span.status == "cancelled":
                continue
            if span.kind == "tool" and span.id in live:
                self._record_read(case, span, outcome.matches.get(span.id), unused)
            elif span.kind == "tool" and span.id in outcome.matches:
                self._record_saved_history(case, span, outcome.matches[span.id])
                if span.effect == "read" and _is_about_a_person(self._masker, call_of(span).input):
                    self._update.warn(f"{span.name} keeps its reply, because it looks up a made-up person.")
            elif span.id in live:
                turns.append(reply_of(call_of(outcome.restored(span)), self._anonymizer))
        if turns and not (outcome.divergence or outcome.live_model_failure):
            case.model = turns
        self._record_store(case, outcome)
        for note in (*outcome.notes, *outcome.undeclared_tools()):
            self._update.warn(self._anonymizer.text(note))

    def _record_store(self, case: Case, outcome: Outcome) -> None:
        """Replace the entries for each place of a store at which a live read found something new."""
        reads = [span for span in outcome.spans if span.name == LANGGRAPH_STORE]
        for place in dict.fromkeys(span.input for span in reads if span.id in outcome.changed_data):
            calls = (call_of(outcome.restored(span)) for span in reads if span.input == place)
            new = [reply_of(call, self._anonymizer) for call in calls]
            old = [
                index
                for index, each in enumerate(case.state)
                if (each.name, each.arguments) == (LANGGRAPH_STORE, new[0].arguments)
            ]
            others = [each for index, each in enumerate(case.state) if index not in old]
            first = min(old, default=len(others))
            case.state = [*others[:first], *new, *others[first:]]

    def _record_read(self, case: Case, span: RawSpan, matched: int | None, unused: list[int]) -> None:
        """Replace the entry that answered this call, else an unused one of that tool, else add one."""
        tools, new = case.tools, reply_of(call_of(span), self._anonymizer)
        if span.confidential:
            new = CaseReply(name=new.name, reply=blank("confidential"))
        index = next((i for i in unused if tools[i].name == new.name), None) if matched is None else matched
        if new.error and (index is None or not tools[index].error):
            self._update.warn(f"{new.name} failed with {new.error.type}, which is not recorded.")
        elif index is None:
            tools.append(new)
        else:
            changed = {field: getattr(new, field) for field in _REPLY_FIELDS}
            if matched is None:
                unused.remove(index)
                _expect_new_arguments(case, tools[index], new)
                changed["arguments"] = new.arguments
            tools[index] = structs.replace(tools[index], **changed)

    def _record_saved_history(self, case: Case, span: RawSpan, index: int) -> None:
        """Follow the call that saves the conversation, whose arguments change with every new reply."""
        old = case.tools[index]
        if has_answers(old.arguments) and not span.confidential:
            new = structs.replace(old, arguments=reply_of(call_of(span), self._anonymizer).arguments)
            if _differ(old.arguments, new.arguments):
                _expect_new_arguments(case, old, new)
                case.tools[index] = new

    def _note_names(self) -> None:
        names = self._anonymizer.remaining_names
        new = set(names([as_text(self._case)])).difference(names([self._old_text]))
        self._update.name_like = sorted(new.union(self._update.name_like))


def _differ(old: object, new: object) -> bool:
    return without_times_and_ids(canonical(old)) != without_times_and_ids(canonical(new))


def _given_conversation(case: Case) -> list[object]:
    return [case.input, *(each.reply for each in conversation_in(case))]


def _put_turns(case: Case, turns: Sequence[Replacements]) -> None:
    """Put the new texts of the earlier turns wherever the case holds its conversation."""
    case.input = with_new_turns(case.input, turns)
    for each in conversation_in(case):
        each.reply = with_new_turns(each.reply, turns)


def _expect_new_arguments(case: Case, old: CaseReply, new: CaseReply) -> None:
    """Update an expectation that repeats the recorded call. One written by hand stays."""
    for step in (case.expect and case.expect.tools) or ():
        is_same_call = step == ExpectedStep(name=old.name, arguments=old.arguments)
        if (
            is_same_call
            and isinstance(step, ExpectedStep)
            and not holds_subset(step.arguments, new.arguments)
        ):
            step.arguments = new.arguments
            return


def _states(outcome: Outcome) -> Iterator[RecordedCall]:
    for span in outcome.spans:
        if span.instrumentation == "state" and span.name in CONVERSATION_STATES:
            yield call_of(outcome.restored(span))


def _anonymizer(workspace: Workspace, case: Case, outcome: Outcome) -> Anonymizer:
    """Make an anonymizer that keeps what the case holds already, since those are stand-ins."""
    plays = [*outcome.earlier, outcome]
    keys = tuple(dict.fromkeys(key for each in plays for span in each.spans for key in span.mask))
    secret = workspace.keys.hash_secret
    anonymizer = Anonymizer(workspace.masker, secret, case.run or "", keys, public=as_text(case))
    confidential = (span for each in plays for span in each.spans if span.confidential)
    for span in (span for span in confidential if not span.within_confidential):
        call = call_of(span)
        anonymizer.learn_confidential(call.input, call.output)
        for message in span.error_messages():
            anonymizer.learn_confidential(message, None)
    calls = (call_of(span) for each in plays for span in top_level_calls(each.spans))
    stored = (
        call_of(each.restored(span)) for each in plays for span in each.spans if span.name == LANGGRAPH_STORE
    )
    for call in (*calls, *stored, *_states(outcome)):
        for value in (*(call.messages or [call.input or b""]), call.output):
            anonymizer.learn(value)
        if call.failure:
            anonymizer.learn_error(call.failure)
    anonymizer.finish_learning([value for each in plays for value in each.spans[0].sensitive or ()], (), ())
    return anonymizer


def _new_text(each: CaseFile, case: Case, update: CaseUpdate) -> str:
    """Rewrite only the sections that changed, so that comments elsewhere stay."""
    if case == each.case:
        return ""
    text = Path(each.file).read_text(encoding="utf-8-sig", errors="replace")
    before, after = msgspec.to_builtins(each.case), msgspec.to_builtins(case)
    for name in _SECTIONS:
        if before.get(name) != after.get(name):
            section = write_yaml({name: after[name]}) if name in after else ""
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
    update.diff = describe_changes(each.case, case)
    return text
