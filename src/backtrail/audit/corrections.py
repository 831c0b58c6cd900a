"""Corrects audit entries that hold a value which was found to be private only after they were stored.

An entry in a chain never changes. So a corrected copy is appended, with an entry that records this, and then
the content of the original is erased. The chain still verifies, and shows that a correction was made.
"""

from collections.abc import Callable, Collection, Iterable
from hashlib import blake2b

from msgspec import structs

from backtrail.audit.chain import AdminEvent, is_sound, record_admin_event
from backtrail.audit.entries import CALL_KINDS, AuditLog, AuditQuery, ChainEntry, Entry


def correct_entries(log: AuditLog, runs: Collection[str], correct: Callable[[Entry], Entry]) -> None:
    """Replace each entry of these runs that `correct` changes. Every step can be repeated after a crash."""
    # Of two processes that correct one entry, the first one's copy is stored. So look at the copies again.
    while True:
        # An entry that was tampered with stays as it is, for `verify` to report.
        found = log.find(AuditQuery(runs=list(runs), kinds=CALL_KINDS))
        stale = [
            (chained, corrected)
            for chained in found
            if chained.entry.has_content and is_sound(chained)
            if (corrected := correct(chained.entry)) != chained.entry
        ]
        if not stale:
            return
        log.append([structs.replace(corrected, id=_copy_id(corrected.id)) for _, corrected in stale])
        hashes = [chained.hash for chained, _ in stale]
        what = f"replaced {len(stale)} entries with copies that mask a value found later"
        record_admin_event(log, "remask", AdminEvent(what, "masking", erased=hashes))
        log.erase(hashes)


def without_replaced(entries: Iterable[ChainEntry]) -> list[ChainEntry]:
    """Leave out the erased originals of corrected entries."""
    listed = list(entries)
    ids = {chained.entry.id for chained in listed}
    return [each for each in listed if each.entry.has_content or _copy_id(each.entry.id) not in ids]


def _copy_id(original: str) -> str:
    return blake2b(f"corrected {original}".encode(), digest_size=16).hexdigest()
