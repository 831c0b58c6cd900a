"""Gives up sealed values that hold a credential which was found late, where this host cannot open them.

Emptying all that cannot be opened would cost each session with a token its replays. So values are given up
only where the masked text, or a blob's label, shows that the credential had been mentioned.
"""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import msgspec

from backtrail.audit.entries import CALL_KINDS, AuditLine, AuditLog, AuditQuery, CallMetadata, Entry
from backtrail.processing.known_records import RecordCipher
from backtrail.processing.stored_text import StoredText
from backtrail.processing.value_sealer import EXPOSED, words_in
from backtrail.processing.vault import locked_entries
from backtrail.store.interface import RemaskableStore, Sealed
from backtrail.trace.shortening import CUT

if TYPE_CHECKING:
    from backtrail.privacy.keys import Keys


def exposed_entries(
    store: RemaskableStore,
    keys: "Keys",
    runs: Collection[str],
    editor: StoredText,
    checked: set[tuple[str, str]],
    cipher: RecordCipher,
) -> list[Sealed]:
    """Return the vault entries that may hold a credential and cannot be corrected here.

    `checked` names the entries that an agent has corrected itself. There are some only if it found a mention.
    """
    locked = {run: locked_entries(_unchecked(store.sealed(run), run, checked), keys) for run in runs}
    if not any(locked.values()):
        return []
    marked = {run for run in runs if any(EXPOSED in words_in(entry.blob, cipher) for entry in locked[run])}
    since = _since_first_mention(store, runs, editor, checked, marked)
    return [
        entry
        for run in runs
        for entry in locked[run]
        if run in since or editor.has_credential_among(words_in(entry.blob, cipher))
    ]


def _since_first_mention(
    store: RemaskableStore,
    runs: Collection[str],
    editor: StoredText,
    checked: set[tuple[str, str]],
    marked: set[str],
) -> set[str]:
    """Return the runs from the first whose masked text shows a mention on, since each history repeats it."""
    spans = {run: store.spans(run) for run in runs}
    shown = marked | {run for run in runs if editor.shows_withheld(spans[run])}
    if not (shown := shown or {run for run, _ in checked}):
        return set()
    starts = {run: [span.started_at for span in spans[run] if span.started_at] for run in runs}
    first = min((start for run in shown for start in starts.get(run, ())), default=None)
    return {run for run in runs if not (first and starts[run]) or max(starts[run]) >= first}


def _unchecked(sealed: list[Sealed], run: str, checked: set[tuple[str, str]]) -> list[Sealed]:
    """Return the run's own entries, less the checked ones and what their writer has sealed since."""
    own = [entry for entry in sealed if entry.run == run]
    last = max((at for at, entry in enumerate(own) if (run, entry.id) in checked), default=len(own))
    return [entry for entry in own[:last] if (run, entry.id) not in checked]


def exposed_arguments(
    log: AuditLog, keys: "Keys", editors: Mapping[str, StoredText], cipher: RecordCipher
) -> set[bytes]:
    """Return the sealed audit arguments that hold a credential and cannot be corrected here."""
    found = log.find(AuditQuery(runs=list(editors), kinds=CALL_KINDS)) if editors else []
    entries = [chained.entry for chained in found if chained.entry.line]
    locked = [entry for entry in entries if entry.sealed and not keys.can_reopen("audit", entry.sealed)]
    if not locked:
        return set()
    inputs = [(entry, msgspec.json.decode(entry.line, type=AuditLine).input or "") for entry in entries]
    shown = {_call_of(entry) for entry, text in inputs if editors[entry.run].shows_withheld(text)}
    # Where one call of a run has it, another may have it past the end of its preview.
    runs = {run for run, *_ in shown}
    shown |= {_call_of(e) for e, text in inputs if e.kind != "intent" and e.run in runs and CUT in text}
    # An outcome has sealed arguments only if its writer found a credential in those of the intent.
    replaced = {_call_of(entry) for entry in entries if entry.kind == "outcome" and entry.sealed}
    return {
        entry.sealed
        for entry in locked
        if _call_of(entry) in shown
        or (entry.kind == "intent" and _call_of(entry) in replaced)
        or EXPOSED in (words := words_in(entry.sealed, cipher))
        or editors[entry.run].has_credential_among(words)
    }


def _call_of(entry: Entry) -> tuple[str, str, int]:
    call = msgspec.json.decode(entry.facts, type=CallMetadata)
    return entry.run, call.span, call.index
