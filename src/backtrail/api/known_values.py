"""Gives writers and readers the values that a run or session has learnt to mask, as encrypted hashes."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from backtrail.api.registry import operation
from backtrail.errors import StoreUnavailable
from backtrail.store.interface import KnownRecord
from backtrail.store.known import load_records
from backtrail.workspace import Workspace

if TYPE_CHECKING:
    from backtrail.privacy.known_values import KnownValues
    from backtrail.processing.vault import Withhold


@operation("reader", "writer", "auditor")
def known_records(
    workspace: Workspace,
    runs: tuple[str, ...] = (),
    sessions: tuple[str, ...] = (),
    have: tuple[str, ...] = (),
) -> list[KnownRecord]:
    """Return the encrypted hashes of what these runs and their sessions have learnt to mask."""
    return load_records(workspace.store.known, runs, sessions, have)


@operation("reader", "writer", changes=True)
def finish_masking(workspace: Workspace) -> None:
    """Return once all stored text is masked with the values that were found after it was written."""
    if not workspace.remasker.catch_up():
        raise StoreUnavailable("The store is unavailable, so earlier text is not masked yet. Try again.")


def known_to(workspace: Workspace, run: str) -> "KnownValues":
    return known_in(workspace, known_records(workspace, (run,)))


def remasking(workspace: Workspace, run: str) -> Callable[[str], str]:
    """Return a function that masks in a text the values that are known to this run by now."""
    from backtrail.processing.stored_text import StoredText

    editor = StoredText(workspace.masker, known_to(workspace, run))
    return lambda text: editor.record(text)[0]


def runs_that_know(workspace: Workspace, value: str) -> dict[str, bool]:
    """Return each run with a hash of this value, and whether it is confidential. It reads every record."""
    from backtrail.privacy.confidential import short_phrase_of
    from backtrail.privacy.normalized_text import fold
    from backtrail.privacy.patterns import as_pattern
    from backtrail.processing.known_records import RecordCipher

    cipher, plain = RecordCipher(workspace.keys), fold(value.strip())
    pattern, phrase = as_pattern(plain), short_phrase_of(plain)
    runs: dict[str, bool] = {}
    for record in (record for page in workspace.store.known.pages() for record in page):
        if (hashes := cipher.open(record)) and ((hides := phrase in hashes.phrases) or hashes.has(pattern)):
            runs[record.run] = hides or runs.get(record.run, False)
    return runs


def lasting_records(workspace: Workspace, value: str, runs: Collection[str]) -> list[KnownRecord]:
    """Return what stays of these runs' records once the value is forgotten.

    Their sessions and chats go on withholding credentials and confidential text, and can still correct
    their audit entries.
    """
    from backtrail.privacy.confidential import short_phrase_of
    from backtrail.privacy.detect.match import SECRET
    from backtrail.privacy.normalized_text import fold
    from backtrail.processing.known_records import RecordCipher
    from backtrail.processing.response_chains import pointer_to

    cipher, known = RecordCipher(workspace.keys), workspace.store.known
    records, phrase = known.records(runs), short_phrase_of(fold(value))
    links = {(each.run, each.session) for each in records if each.session}
    kept = [cipher.seal(run, session, None) for run, session in links]
    linked = {run for run, _ in links}
    for record in known.blobs([each for each in records if each.holds == "withheld"]):
        if not (record.run in linked or known.runs_in([pointer_to(record.run, None, cipher)], 1)):
            continue
        if hashes := cipher.open(record):
            hashes.values = [(sort, entries) for sort, entries in hashes.values if sort.kind == SECRET]
            hashes.phrases = [each for each in hashes.phrases if each != phrase]
            hashes.heads = []  # nothing tells those of credentials from those of personal values
            kept.append(cipher.seal(record.run, record.session, hashes))
    return kept


def withholder(workspace: Workspace, run: str) -> "Withhold | None":
    """Return a function that takes the run's credentials and confidential text out of a whole value.

    The store corrects sealed values itself, unless its host lacks the key that opens them.
    """
    return withholder_of(workspace, known_records(workspace, (run,)))


def withholder_of(workspace: Workspace, records: list[KnownRecord]) -> "Withhold | None":
    if not (records := [each for each in records if each.holds == "withheld"]):
        return None
    from backtrail.processing.stored_text import StoredText

    return StoredText(workspace.masker, known_in(workspace, records)).withhold


def known_in(workspace: Workspace, records: list[KnownRecord]) -> "KnownValues":
    from backtrail.privacy.known_values import KnownValues
    from backtrail.processing.known_records import RecordCipher

    return RecordCipher(workspace.keys).load(records, KnownValues())
