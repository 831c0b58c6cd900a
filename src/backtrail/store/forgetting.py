"""Finding what mentions a person, and erasing it."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.store.audit import AuditQuery, Link
from backtrail.store.audit_calls import CALL_KINDS, fold
from backtrail.store.audit_chain import Deed, enter_deed
from backtrail.store.audit_terms import user_terms
from backtrail.store.interface import Batch, Run, RunQuery, Store
from backtrail.trace.records import Feedback, Summary
from backtrail.trace.values import encode

_PAGE = 5000


class Person:
    """A value, as it may be stored: readable, as a pseudonym, or as a term of the audit log."""

    def __init__(self, value: str, handles: Sequence[str], terms: Sequence[str]) -> None:
        self.value, self.handles, self.terms = value, handles, terms
        self._readable = re.compile(rf"(?:(?<![\w-])|(?<=\\[nrt])){re.escape(value)}(?![\w-])", re.IGNORECASE)

    def is_in(self, record: object) -> bool:
        text = encode(record).decode()
        pseudonyms = tuple(found[2] for found in PSEUDONYM.finditer(text))
        return any(handle.startswith(pseudonyms) for handle in self.handles) or bool(
            self._readable.search(text)
        )


class Mentions(Struct):
    traces: list[Run]
    summaries: list[Summary]  # as they will be
    comments: list[Feedback]
    audit: list[Link]


def find_mentions(store: Store, person: Person) -> Mentions:
    traces = _traces(store, person)
    erased = {run.summary.id for run in traces}
    return Mentions(
        traces=traces,
        summaries=[new for old in _summaries(store) if (new := _without(old, person)) != old],
        # A comment on such a run speaks of the person even where it does not name them.
        comments=[r for r in store.feedback() if r.comment and (r.run in erased or person.is_in(r.comment))],
        audit=_audit_links(store, person),
    )


def erase_mentions(store: Store, found: Mentions, *, audit: bool, by: str) -> None:
    """Each step can be repeated, so after a crash the same command finishes the job."""
    links = [link.hash for link in found.audit] if audit else []
    what = f"erased {len(found.traces)} traces and the content of {len(links)} audit entries"
    enter_deed(store.audit, "forget", Deed(what, by, erased=links))
    if links:
        store.audit.erase(links)
    store.write(Batch(feedback=[structs.replace(report, comment=None) for report in found.comments]))
    store.eraser.drop_detail([run.summary.id for run in found.traces], "forgotten")
    store.eraser.scrub(found.summaries)
    store.eraser.compact()


def _traces(store: Store, person: Person) -> list[Run]:
    query = RunQuery(with_detail=True, replays=True, limit=0)
    indexed = store.runs(structs.replace(query, mentions=person.handles)) if person.handles else []
    runs = {run.summary.id: run for run in indexed}
    # A search finds the words in any order and place, which is too loose for erasing.
    for run in store.runs(structs.replace(query, words=person.value)):
        if run.summary.id not in runs and person.is_in(store.spans(run.summary.id)):
            runs[run.summary.id] = run
    return sorted(runs.values(), key=lambda run: run.at, reverse=True)


def _summaries(store: Store) -> Iterator[Summary]:
    """All of them: a summary outlives the index of what its run mentions."""
    query = RunQuery(replays=True, limit=_PAGE)
    while page := store.runs(query):
        yield from (run.summary for run in page)
        query.before = page[-1].cursor


def _without(summary: Summary, person: Person) -> Summary:
    if not person.is_in((summary.user, summary.session, summary.tags)):
        return summary
    return structs.replace(
        summary,
        user=None if person.is_in(summary.user) else summary.user,
        session=None if person.is_in(summary.session) else summary.session,
        tags={name: tag for name, tag in summary.tags.items() if not person.is_in((name, tag))},
    )


def _audit_links(store: Store, person: Person) -> list[Link]:
    """With the other entries of the same calls: an intent may seal what only its outcome is indexed under."""
    found = store.audit.find(AuditQuery(terms=[*person.terms, *user_terms(person.handles)]))
    ids, runs = {link.entry.id for link in found}, list({link.entry.run for link in found})
    related = store.audit.find(AuditQuery(runs=runs, kinds=CALL_KINDS)) if runs else []
    for account in fold(related):
        if any(entry.id in ids for entry in account.entries):
            ids.update(entry.id for entry in account.entries)
    return [link for link in related if link.entry.id in ids and link.entry.has_content]
