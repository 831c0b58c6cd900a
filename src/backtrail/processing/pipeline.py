"""Turns a list of raw spans into one masked and sealed batch, and stores it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from msgspec import structs

from backtrail import malloc
from backtrail.audit.entries import AuditLog
from backtrail.llm.usage import set_returned_usage
from backtrail.native import network_lock
from backtrail.privacy.keys import Keys
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.processing.audit import Auditor
from backtrail.processing.known_records import RecordCipher
from backtrail.processing.outbox_remasking import reseal_sent
from backtrail.processing.outside_calls import OutsideCalls
from backtrail.processing.parsed_spans import ParsedSpan, parse_spans, read_object
from backtrail.processing.pricing import Pricing
from backtrail.processing.recent_values import RecentValues
from backtrail.processing.response_chains import ResponseChains
from backtrail.processing.spans import mask_info, mask_span
from backtrail.processing.state import RunState, RunStates
from backtrail.processing.value_parser import ValueParser
from backtrail.processing.values import ValueRedactor
from backtrail.processing.vault import Vault
from backtrail.settings import Settings
from backtrail.store.interface import Batch, MaskingSink, RunPart
from backtrail.store.known import Scopes, is_run_id
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import WRITES, Feedback, RunInfo, Span
from backtrail.trace.times import now

COMMENT_CHARS = 2000
_RUNS_AT_ONCE = 10
Written = tuple[RawSpan, Span, KnownValues]


class _ParsedRun(NamedTuple):
    run: str
    state: RunState
    spans: list[ParsedSpan]
    infos: list[RunInfo]


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        keys: Keys,
        masker: Masker,
        sink: MaskingSink,
        journal: Callable[[], AuditLog],
    ) -> None:
        self._settings = settings
        self._keys = keys
        self._masker = masker
        self._sink = sink
        self._pricing = Pricing(settings)
        self._parser = ValueParser(keys.hash_secret, masker)
        self.auditor = Auditor(keys, masker, journal, self._parser)
        self._vault = Vault(keys, sink)
        self._states = RunStates()
        self._recent = RecentValues(lambda run: self._states.peek(run).known)
        self._outside_calls = OutsideCalls(masker)
        self._has_seen_a_run = False  # else calls share only credentials and private text, which are rare
        self._cipher = RecordCipher(keys)
        self._chains = ResponseChains(self._cipher, sink)
        self._started_at = now()
        self._lock = network_lock()

    def write(self, spans: Sequence[RawSpan], losses: Mapping[str, int] | None = None) -> list[Span]:
        """Mask the spans, store them durably and return them. After an error they may be written again."""
        runs = _by_run(spans)
        with self._lock:
            states = {run: self._state_of(run, own) for run, own in runs.items()}
            batch = Batch(losses=dict(losses or {}))
            try:
                for run, state in states.items():
                    batch.known += self._chains.link(run, runs[run], state)
                self._load_known(
                    {run: state for run, state in states.items() if self._is_shared(state, runs[run])}
                )
                self._write(runs, states, batch)
            except BaseException:
                self._roll_back_caches(states.values())
                raise
            finally:
                self._parser.end_batch()
            for run, own in runs.items():
                state, ended = states[run], any(raw.parent is None and raw.status != "open" for raw in own)
                self._states.weigh(run, state, ended=ended)
                if ended and not state.session:
                    self._parser.chats.drop(state.scope.key)
        return [span for part in batch.runs for span in part.spans]

    def write_feedback(self, report: Feedback) -> Feedback:
        """Mask a new or triaged report, or an assessment, and store it."""
        state = self._state_for(report)
        batch = Batch(feedback=[self._masked_feedback(report, state)], key_ids=self._keys.ids)
        # A comment may label a value that its run has shown without a label.
        new, taught = KnownValues(), dict[str, RunState]()
        if report.comment and (record := state.scope.save(report.run, "", self._cipher, new)):
            batch.known.append(record)
            self._pass_on(new, taught, batch)
            self._recent.add(new)
        try:
            self._sink.write(batch)
        except BaseException:
            self._roll_back_caches(taught.values())
            raise
        return batch.feedback[0]

    def write_assessments(self, assessments: Sequence[Feedback]) -> None:
        """Mask several assessments, and store them together."""
        if assessments:
            masked = [self._masked_feedback(each, self._state_for(each)) for each in assessments]
            self._sink.write(Batch(feedback=masked, key_ids=self._keys.ids))

    def _state_for(self, report: Feedback) -> RunState:
        state = RunState()
        state.known.absorb(self._states.peek(report.run).known)
        self._load_known({report.run: state})
        return state

    def _masked_feedback(self, report: Feedback, state: RunState) -> Feedback:
        redactor = self._redactor(report.run, state)
        found = report.assessment
        return structs.replace(
            report,
            assessment=found and structs.replace(found, name=redactor.name(found.name) or ""),
            comment=report.comment and redactor.text(report.comment, COMMENT_CHARS),
            quote=report.quote and redactor.text(report.quote, COMMENT_CHARS),
            cause=redactor.name(report.cause),
            action=redactor.name(report.action),
        ).keyed()

    def learn(self, spans: Iterable[RawSpan]) -> None:
        """Learn the private values in spans that will be written later. Never waits for a write."""
        for run, own in _by_run(spans).items():
            self._read(run, own, self._state_of(run, own))

    def make_room(self) -> None:
        """Free the memory that only saves time, before a very large request is read."""
        with self._lock:
            self._parser.clear()
            self._states.forget_ended()
            self._masker.clear_caches()
        malloc.trim()

    def memory_of(self, raw: RawSpan) -> KnownValues:
        """Return the known values of the span's run, to mask with ahead of its batch."""
        state = self._state_of(raw.run, [raw])
        if state.audited_with is None:
            state.audited_with = state.scope.fingerprint
        return state.known

    def _state_of(self, run: str, spans: list[RawSpan]) -> RunState:
        state = self._states.of(run, next((s.info.session for s in spans if s.info and s.info.session), None))
        state.parent = state.parent or next(filter(None, map(_linked_run, spans)), None)
        state.other_sessions.update(*map(attrgetter("other_sessions"), spans))
        return state

    def _is_shared(self, state: RunState, spans: list[RawSpan]) -> bool:
        """Return whether another process may have stored known values for this run."""
        began_here = any(raw.parent is None and _is_after(raw.started_at, self._started_at) for raw in spans)
        return bool(state.session or state.parent or state.chats) or (
            state.recorded_as is None and not began_here
        )

    def _load_known(self, states: Mapping[str, RunState]) -> None:
        sessions = {
            run: [self._cipher.session(state.session), *self._links(state)] for run, state in states.items()
        }
        have = {record for state in states.values() for record in state.scope.record_ids}
        runs = {*states, *(state.parent for state in states.values() if state.parent)}
        runs.update(*(state.chats.values() for state in states.values()))
        stored = (
            self._sink.known_records(runs, set().union(*sessions.values()) - {""}, have) if states else None
        )
        if stored:
            scopes = Scopes(stored)
            for run, state in states.items():
                records = [scopes.values(run, session, state.parent) for session in sessions[run]]
                records += map(scopes.values, state.chats.values())  # its link may not be stored yet
                state.scope.load(list(chain.from_iterable(records)), self._cipher)

    def _links(self, state: RunState) -> set[str]:
        """Return the further sessions whose known values the run shares, as they are stored."""
        return {*map(self._cipher.session, state.other_sessions), *state.chats}

    def _write(self, runs: dict[str, list[RawSpan]], states: dict[str, RunState], batch: Batch) -> None:
        self._vault.start_batch()
        writes: list[Written] = []
        before_masking: dict[str, object] = {}
        # Stage by stage, a few runs at a time, keeps each stage's code in the processor's caches.
        for group in _in_groups(runs):
            read = [self._read(run, runs[run], states[run]) for run in group]
            before_masking |= {each.run: each.state.known.state for each in read}
            masked = [self._mask_run(each, batch.losses, writes) for each in read]
            batch.runs += [redactor.part(spans) for redactor, spans in masked]
        new = KnownValues() if self._outside_calls else None
        for part in batch.runs:
            self._save_known(part, states[part.id], batch, new)
        if new and new.has_free_text and not all(state.lends for state in states.values()):
            self._recent.add(new)
        if new and (new.has_free_text or self._has_seen_a_run):
            self._pass_on(new, states, batch)
        for part in batch.runs:
            state = states[part.id]
            if state.known.state is before_masking[part.id]:  # else its first spans missed a value
                audited = any(raw.audited for raw in runs[part.id])
                part.masked_with = (state.audited_with or "") if audited else state.scope.fingerprint
        batch.key_ids = self._keys.ids
        if writes:
            self.auditor.enter(writes)
        self._sink.write(batch)

    def _pass_on(self, new: KnownValues, states: dict[str, RunState], batch: Batch) -> None:
        """Add the new values to the earlier calls that hold them. `states` gains theirs, for a rollback."""
        taught: dict[str, RunState] = {}

        def known_of(run: str) -> KnownValues:
            taught[run] = states.setdefault(run, self._states.peek(run))
            return taught[run].known

        self._outside_calls.pass_on(new, known_of)
        for run, state in taught.items():
            self._save_known(RunPart(run, []), state, batch)

    def _save_known(
        self, part: RunPart, state: RunState, batch: Batch, new: KnownValues | None = None
    ) -> None:
        scope, session = state.scope, self._cipher.session(state.session)
        if record := scope.save(part.id, session, self._cipher, new):
            batch.known.append(record)
            if state.lends:  # an audit intent may have added values since its spans were masked
                self._recent.note(part.id)
        elif state.recorded_as != session:
            batch.known.append(self._cipher.seal(part.id, session, None))
        links = self._links(state) - {session}
        links.update(filter(is_run_id, [state.parent or ""]))
        batch.known += [self._cipher.seal(part.id, link, None) for link in links - state.recorded_links]
        state.recorded_as, state.recorded_links = session, links
        if self._settings.url:
            if record and record.holds == "withheld":
                batch.resealed += reseal_sent(scope, self._masker, self._keys)
            scope.hold(part.sealed)

    def _roll_back_caches(self, states: Iterable[RunState]) -> None:
        """Clear the deduplication caches after a failed write, so the next batch stores the values again."""
        self._vault.forget_histories()
        for state in states:
            state.known.mark_unsaved()
            state.recorded_as, state.recorded_links = None, set()
            state.indexed.clear()
            state.sealed.clear()
            state.private_sealed = 0

    def _read(self, run: str, spans: list[RawSpan], state: RunState) -> _ParsedRun:
        if _has_outside_calls(spans):
            state.known.borrow_from(self._recent.pool)
        infos: list[RunInfo] = []
        for raw in spans:
            if raw.info and raw.info not in infos[-1:]:
                infos.append(raw.info)
            for user in raw.other_users:
                self._masker.learn_user(user, state.known)
        for info in infos:
            if info.user:
                self._masker.learn_user(info.user, state.known)
            if info.tags:
                read_object(info.tags, self._parser, state)
        return _ParsedRun(run, state, parse_spans(spans, self._parser, state), infos)

    def _mask_run(
        self, read: _ParsedRun, losses: dict[str, int], writes: list[Written]
    ) -> tuple[ValueRedactor, list[Span]]:
        run, state, spans, infos = read
        redactor = self._redactor(run, state)
        replayed = any(info.replay_of for info in infos)
        masked: list[Span] = []
        last_info, last_masked_info = None, None
        for parsed in spans:
            raw = parsed.raw
            if raw.kind == "model":
                set_returned_usage(raw)
            if raw.tokens_in is not None:  # a model call, or a run of which only the totals are known
                self._pricing.price(raw)
            span = mask_span(parsed, redactor, self._settings, self._keys.hash_id)
            # Facts that a source repeats on every span are stored once a batch.
            if raw.info and raw.info != last_info:
                last_info = raw.info
                span.info = last_masked_info = mask_info(raw.info, redactor)
            elif raw.info and (raw.parent is None or raw.kind == "run"):
                span.info = last_masked_info
            for user in raw.other_users:  # so that a search, and `forget`, find the run
                redactor.text(user, how=self._masker.identity)
            if raw.status != "open" and not replayed and _touches_a_write(span):
                writes.append((raw, span, state.known))
            if raw.outside and raw.kind != "run":  # a root only repeats its call
                self._outside_calls.keep(raw)
            masked.append(span)
        if not all(parsed.raw.outside for parsed in spans):
            self._has_seen_a_run = state.lends = True
            if state.known.state:
                self._recent.note(run)
        if redactor.unmaskable:
            losses["values_masking_failed"] = losses.get("values_masking_failed", 0) + redactor.unmaskable
        return redactor, masked

    def _redactor(self, run: str, state: RunState) -> ValueRedactor:
        return ValueRedactor(
            run, state, self._masker, self._parser, self._vault, self._settings.privacy.previews
        )


def _by_run(spans: Iterable[RawSpan]) -> dict[str, list[RawSpan]]:
    runs: defaultdict[str, list[RawSpan]] = defaultdict(list)
    for span in spans:
        runs[span.run].append(span)
    for own in runs.values():
        own.sort(key=attrgetter("order"))
    return runs


def _in_groups(runs: dict[str, list[RawSpan]]) -> Iterator[list[str]]:
    """Yield a few runs at a time. Calls outside any run come last, as they borrow what the others find."""
    for outside in (False, True):
        waiting = (run for run, own in runs.items() if _has_outside_calls(own) == outside)
        while group := list(islice(waiting, _RUNS_AT_ONCE)):
            yield group


def _has_outside_calls(spans: list[RawSpan]) -> bool:
    return any(map(attrgetter("outside"), spans))


def _linked_run(raw: RawSpan) -> str | None:
    """Return the run whose known values the span's run shares, apart from those of its session."""
    return (raw.info and (raw.info.parent or raw.info.replay_of)) or raw.thread_of


def _is_after(time: datetime | None, other: datetime) -> bool:
    return time is not None and time > other


def _touches_a_write(span: Span) -> bool:
    if span.kind != "model":
        return span.effect in WRITES
    hosted = (each.call for each in span.hosted_calls or ())
    return any(call.effect in WRITES for call in (*(span.asks or ()), *(span.replies or ()), *hosted))
