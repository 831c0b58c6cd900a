"""Rules about the records that a session wrote to."""

import re
from collections.abc import Iterator, Sequence

from backtrail.diagnosis.rules.context import ADMISSION, Evidence, RuleContext, said, trouble, words_of
from backtrail.diagnosis.run_tree import day_in, fields_of
from backtrail.render.formatting import listed
from backtrail.trace.paths import last_key
from backtrail.trace.records import Span

_ID_WORDS = {"id", "ids", "number", "no", "ref", "reference", "key", "sku", "path"}
_OWNERS = {"user", "customer", "client", "tenant", "session"}
_TOKEN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
_SHAPE = str.maketrans("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", "X" * 36)
_MOST_CALLS = 200


def _records(span: Span) -> list[str]:
    """Return the ids of what a call is about: those that its name mentions, or else all but an owner's."""
    ids = [
        (words, str(value).lstrip("#"))
        for path, value in fields_of(span.input).items()
        if type(value) in (str, int) and "." not in path and not day_in(value)
        if (words := words_of(last_key(path)))
        and (words[-1] in _ID_WORDS or (words[-1] in words_of(span.name) and re.search("[0-9]", str(value))))
    ]
    named = [value for words, value in ids if words[0] in words_of(span.name)]
    return named or [value for words, value in ids if words[0] not in _OWNERS]


def earlier_write(case: RuleContext) -> Iterator[Evidence]:
    """Suspect the write that changed a record, when a later call on that record was refused for good."""
    failed = [span for span in case.tools if span.status in ("rejected", "error")][-_MOST_CALLS:]
    if not failed:
        return
    written = [(span, _records(span)) for span in case.done_writes[-_MOST_CALLS:]]
    for refused in failed:
        records, before = _records(refused), None
        for write, its in written:
            if not records or set(its).isdisjoint(records):
                continue
            if write.run != refused.run or case.place[write.id] < case.place[refused.id]:
                before = write
            elif write.name == refused.name:  # it worked later, so the record's state was not in the way
                break
        else:
            if before:
                shared = next(record for record in records if record in _records(before))
                reason = (
                    f"it changed {shared}, and afterwards {refused.name} on that record {trouble(refused)}"
                )
                yield Evidence(before, "earlier_write", 0.58 if refused.rejection else 0.4, reason)


def skipped_write(case: RuleContext) -> Iterator[Evidence]:
    """Suspect the answer after a write to some of the records that the user named, but not to all."""
    if not (case.run.failed and case.done_writes):
        return
    runs = (*case.earlier, case)
    tried = " ".join(span.input.preview for run in runs for span in run.writes if span.input)
    messages = [
        dict.fromkeys(_TOKEN.findall(message.text))
        for run in runs
        for turn in run.turns
        for message in (turn.input and turn.input.messages) or ()
        if message.role == "user"
    ]
    seen: set[str] = set()
    for write in reversed(case.done_writes[-_MOST_CALLS:]):
        for record in _records(write):
            shape = record.translate(_SHAPE)
            together = (word for words in messages if record in words for word in words)
            alike = (word for word in together if word.translate(_SHAPE) == shape and word not in tried)
            if len(record) > 2 and (left := sorted(set(alike) - seen)):
                seen.update(left)
                own = next(run for run in runs if run.run.id == write.run)
                after = (turn for turn in own.answers if own.place[turn.id] > own.place[write.id])
                reason = (
                    f"the user named {listed(left[:3])} along with {record}, but no write followed for it"
                )
                weight = 0.13 if all(_was_declined(one, runs) for one in left[:3]) else 0.45
                yield Evidence(next(after, write), "skipped_write", weight, reason)


def _was_declined(record: str, runs: Sequence[RuleContext]) -> bool:
    """Return whether the agent spoke of an obstacle near this id, which may be a right refusal."""
    parts = (said(turn).partition(record) for run in runs for turn in run.answers)
    return any(found and ADMISSION.search(f"{before[-60:]} {after[:300]}") for before, found, after in parts)
