"""Finds what mentions a person, and erases it."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import chain

from msgspec import Struct, structs

from backtrail.audit.calls import read_rows
from backtrail.audit.chain import AdminEvent, record_admin_event
from backtrail.audit.entries import CALL_KINDS, AuditQuery, ChainEntry
from backtrail.audit.terms import user_terms
from backtrail.errors import BacktrailError
from backtrail.privacy.keys import ReadingKeys
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.retention.person import Person
from backtrail.store.codec import decompress
from backtrail.store.interface import Batch, KnownRecord, RetentionRow, Sealed, Store, StoredRun
from backtrail.store.periods import LATEST
from backtrail.store.query import RunQuery, RunScope
from backtrail.trace.counters import OTHER, labels_in
from backtrail.trace.records import Assessment, Feedback, Span, Summary
from backtrail.trace.scrubbing import personal_fields, scrubbed
from backtrail.trace.symptoms import without_text

MOST_OPENED = 10_000  # traces that are not pinned; each takes a query, and its whole values soon go anyway

# Takes a run, and returns a function that masks a text with all that the run's session has learnt since.
Remasking = Callable[[str], Callable[[str], str]]
# Takes runs whose known values are to go, and returns those that their sessions must go on masking.
Lasting = Callable[[Collection[str]], list[KnownRecord]]


class _WholeValues:
    """Searches runs' sealed values. An entry is opened once, however many histories build on it."""

    def __init__(self, store: Store, keys: ReadingKeys, matches: Callable[[str], bool]) -> None:
        self._store, self._keys, self._matches = store, keys, matches
        self._verdicts: dict[tuple[str, str], bool] = {}

    def match(self, run: str) -> bool:
        return any(map(self._match, self._store.sealed(run)))

    def _match(self, entry: Sealed) -> bool:
        if (name := (entry.run, entry.id)) not in self._verdicts:
            self._verdicts[name] = self._matches(self._text_of(entry))
        return self._verdicts[name]

    def _text_of(self, entry: Sealed) -> str:
        """Return an entry as text. Its values are JSON, with binary framing between them."""
        try:
            return decompress(self._keys.unseal("vault", entry.blob)).decode(errors="replace")
        except BacktrailError:  # under a key that is elsewhere, or damaged: neither may stop the erasure
            return ""


class Mentions(Struct):
    traces: list[StoredRun]
    other_traces: list[str]  # that are not runs
    unopened: int  # traces that were looked up in the index alone, if they are runs, and else not at all
    summaries: list[Summary]  # as they will be after the erasure
    labels: list[str]  # rejection kinds, and step, tool and score names in signals
    comments: list[Feedback]  # as they will be after the erasure
    audit: list[ChainEntry]


def find_mentions(
    store: Store, person: Person, keys: ReadingKeys, remasking: Remasking, hiding: Sequence[str]
) -> Mentions:
    """Find what mentions a person. `hiding` are the runs in which the value is confidential text."""
    runs = _indexed_runs(store, person) | {run.summary.id: run for run in _unindexed(store, person, hiding)}
    to_open, unopened = _beyond_the_index(store, person, runs, whole=keys.can_open("vault"))
    values = _WholeValues(store, keys, person.is_readable_in)
    opened = [
        trace
        for trace in to_open
        if (not trace.is_run and person.is_in(store.spans(trace.id))) or values.match(trace.id)
    ]
    runs |= {trace.id: run for trace in opened if trace.is_run and (run := store.run(trace.id))}
    runs |= {run.summary.id: run for run in _found_late(store, person, runs, keys, remasking)}
    erased = runs.keys() | {trace.id for trace in opened}
    summaries = list(_changed_summaries(store, person, runs))
    own = erased | {old.id for old, new in summaries if old.user != new.user}
    reports = store.feedback(assessments=True)
    return Mentions(
        traces=sorted(runs.values(), key=lambda run: run.at, reverse=True),
        other_traces=sorted(erased - runs.keys()),
        unopened=unopened,
        summaries=[new for _, new in summaries],
        labels=sorted(
            filter(person.is_in, labels_in(each.counters for each in store.rollups(RunScope(), "month")))
        ),
        comments=[new for old in reports if (new := _report_without(old, person, own)) != old],
        audit=_audit_entries(store, person),
    )


def erase_mentions(
    store: Store, found: Mentions, *, audit: bool, by: str, known_to: Sequence[str], lasting: Lasting
) -> None:
    """Erase what was found. Each step can be repeated, so after a crash a second try finishes.

    `known_to` are the runs that hold a hash of the value, even if their detail is gone.
    """
    hashes = [chained.hash for chained in found.audit] if audit else []
    traces = [*(run.summary.id for run in found.traces), *found.other_traces]
    what = f"erased {len(traces)} traces and the content of {len(hashes)} audit entries"
    record_admin_event(store.audit, "forget", AdminEvent(what, by, erased=hashes))
    if hashes:
        store.audit.erase(hashes)
    store.write(Batch(feedback=found.comments))
    store.eraser.drop_detail(traces, "forgotten")
    kept = lasting(forgetting := {*traces, *(summary.id for summary in found.summaries), *known_to})
    store.known.drop(forgetting)
    store.write(Batch(known=kept))
    store.eraser.scrub(found.summaries)
    store.eraser.scrub_labels(found.labels)
    store.eraser.compact()


def _indexed_runs(store: Store, person: Person) -> dict[str, StoredRun]:
    query = RunQuery(with_detail=True, replays=True, limit=0)
    indexed = store.runs(structs.replace(query, mentions=person.handles)) if person.handles else []
    runs = {run.summary.id: run for run in indexed}
    # A search finds the words in any order and place, which is too loose for erasing.
    for run in store.runs(structs.replace(query, words=person.value)):
        if run.summary.id not in runs and person.is_in(store.spans(run.summary.id)):
            runs[run.summary.id] = run
    return runs


def _unindexed(store: Store, person: Person, hiding: Sequence[str]) -> Iterator[StoredRun]:
    """Yield the runs of these ones' sessions that show the pseudonym, or that made a confidential call.

    Confidential text is not indexed, and a session's hashes do not say which of its runs had it.
    """
    runs = {run.summary.id: run for run in filter(None, map(store.run, hiding))}
    for session in filter(None, {run.summary.session for run in runs.values()}):
        runs |= {run.summary.id: run for run in store.runs(RunQuery(session=session, limit=0))}
    for run in runs.values():
        spans = store.spans(run.summary.id)
        if person.is_in(spans) or any(span.input and span.input.not_kept == "confidential" for span in spans):
            yield run


def _found_late(
    store: Store, person: Person, found: dict[str, StoredRun], keys: ReadingKeys, remasking: Remasking
) -> Iterator[StoredRun]:
    """Yield the other runs of these sessions whose whole values had the value before it was recognised.

    The index does not list those. A search of the vault has found them, if it had the key and the real value.
    """
    if keys.can_open("vault") and not PSEUDONYM.fullmatch(f"<{person.value.strip('<>')}>"):
        return
    for session, known_to in {run.summary.session: run.summary.id for run in found.values()}.items():
        runs = store.runs(RunQuery(session=session, with_detail=True, limit=0)) if session else []
        if not keys.can_open("vault"):
            yield from _likely_to_repeat(store, person, runs, found)
        elif others := [run for run in runs if run.summary.id not in found]:
            values = _WholeValues(store, keys, partial(_is_in_masked, person, remasking(known_to)))
            yield from (run for run in others if values.match(run.summary.id))


def _is_in_masked(person: Person, mask: Callable[[str], str], text: str) -> bool:
    return person.is_in(mask(text))


def _likely_to_repeat(
    store: Store, person: Person, session: list[StoredRun], found: dict[str, StoredRun]
) -> Iterator[StoredRun]:
    """Yield the runs that sent a history to a model, between the session's first and last mention.

    Another user's run counts only if its history builds on one that shows the value, as in a group chat.
    """
    places = [place for place, run in enumerate(session) if run.summary.id in found]
    mentioning = [session[place].summary for place in places]
    users = {None, *(run.user for run in mentioning)}
    showing = {
        run.id
        for run in mentioning
        if person.is_in([(s.input, s.replies) for s in store.spans(run.id) if s.kind == "model"])
    }
    for stored in session[places[0] : places[-1]] if places else ():
        run = stored.summary
        if run.id in found or not any(map(_has_earlier_messages, store.spans(run.id))):
            continue
        if run.user in users or any(entry.run in showing for entry in store.sealed(run.id)):
            yield stored


def _has_earlier_messages(span: Span) -> bool:
    """Return whether a model call's new messages follow more than a system prompt."""
    messages = span.input and span.input.messages
    return bool(messages and messages[0].position > 1)


def _beyond_the_index(
    store: Store, person: Person, found: dict[str, StoredRun], *, whole: bool
) -> tuple[list[RetentionRow], int]:
    """Return the traces that must be opened to be searched, and how many more there are.

    The index covers neither traces that are not runs, nor unmasked values past the end of a preview.
    Of those, it only says where a record number may be.
    """
    query = RunQuery(mentions=person.numbers, with_detail=True, replays=True, limit=0)
    numbered = {run.summary.id for run in store.runs(query)}
    always: list[RetentionRow] = []
    newest: deque[RetentionRow] = deque(maxlen=MOST_OPENED)
    count = 0
    for trace in store.eraser.retention_rows(LATEST):  # a writer's clock may have been ahead
        if trace.id not in found and (not trace.is_run or (whole and trace.vault)):
            (always if trace.pinned or trace.id in numbered else newest).append(trace)
            count += 1
    return [*always, *newest], count - len(always) - len(newest)


def _changed_summaries(
    store: Store, person: Person, erased: Mapping[str, StoredRun]
) -> Iterator[tuple[Summary, Summary]]:
    """Yield each changed summary, before and after. All are searched, since they outlive the search index."""
    # Few pages mention the person, and one search of a whole page is much quicker than one of each run.
    others = (
        summary
        for page in store.eraser.summaries(person.is_in)
        if person.is_in([(personal_fields(each), each.symptoms) for each in page])
        for summary in page
        if summary.id not in erased
    )
    for old in chain((run.summary for run in erased.values()), others):
        if (new := _without(old, person, old.id in erased)) != old:
            yield old, new


def _report_without(report: Feedback, person: Person, own_runs: Set[str]) -> Feedback:
    # What is said of the person's runs speaks of them even where it does not name them.
    is_theirs = report.run in own_runs or (report.assessment and report.assessment.run in own_runs)
    if (report.comment or report.quote) and (
        is_theirs or person.is_in(f"{report.comment or ''}\n{report.quote or ''}")
    ):
        report = structs.replace(report, comment=None, quote=None)
    if person.is_in(report.cause):
        report = structs.replace(report, cause=OTHER)
    if report.assessment and person.is_in(report.assessment.name):
        report = structs.replace(report, assessment=Assessment(OTHER))
    return report


def _without(summary: Summary, person: Person, is_erased: bool) -> Summary:
    if is_erased:
        summary = structs.replace(summary, symptoms=without_text(summary.symptoms))
    if (is_erased or person.is_in(summary.user)) and person.is_part_of(summary.session):
        summary = structs.replace(summary, session=None)
    return scrubbed(summary, person.is_in)


def _audit_entries(store: Store, person: Person) -> list[ChainEntry]:
    """Return all entries of the calls that mention a person: an intent may seal what its outcome indexes."""
    found = store.audit.find(AuditQuery(terms=[*person.terms, *user_terms(person.handles)]))
    ids, runs = {chained.entry.id for chained in found}, list({chained.entry.run for chained in found})
    related = store.audit.find(AuditQuery(runs=runs, kinds=CALL_KINDS)) if runs else []
    for row in read_rows(store.audit, related):
        if any(chained.entry.id in ids for chained in row.entries):
            ids.update(chained.entry.id for chained in row.entries)
    return [chained for chained in related if chained.entry.id in ids and chained.entry.has_content]
