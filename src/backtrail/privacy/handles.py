"""Makes handles: the keyed hashes that pseudonyms show, and that runs are indexed and searched by."""

from collections.abc import Iterable
from functools import lru_cache

from backtrail.privacy.canonical import parts_of_name, spelling, spellings_to_search
from backtrail.privacy.detect.match import Match
from backtrail.privacy.normalized_text import MASKED, NormalizedText, viewed
from backtrail.privacy.pseudonyms import PSEUDONYM, keyed_hash, keyed_hasher
from backtrail.privacy.record_numbers import HASH_DIGITS, record_numbers
from backtrail.privacy.scan import Masked

_SHORT = 200  # values up to this length are cached


class Handles:
    def __init__(self, secret: bytes) -> None:
        self.of_short = lru_cache(maxsize=4096)(self._of_value)
        self._hash = keyed_hash(secret)
        self._record_hasher = keyed_hasher(secret)
        self._record_hasher.update(b"record ")

    def of_user(self, user: str) -> str:
        return self._hash(spelling("user", user))

    def of_match(self, match: Match, view: NormalizedText) -> tuple[str, ...]:
        if match.handles:
            return match.handles
        if match.spelling:
            match.handles = (self._hash(match.spelling),)
        else:
            text = view.text[match.start : match.end]
            match.handles = (self.of_short if len(text) <= _SHORT else self._of_value)(match.kind, text)
        return match.handles

    def _of_value(self, kind: str, text: str) -> tuple[str, ...]:
        """Return the value's own handle, then any others that a search should find it by."""
        own = self._hash(spelling(kind, text))
        return (own, *map(self._hash, parts_of_name(text))) if kind == "name" else (own,)

    def mentions(self, masked: Masked) -> frozenset[str]:
        """Return the handles that a masked value is indexed under: its personal data and record numbers."""
        if masked.mentions is None:
            masked.mentions = masked.handles.union(self._of_records(record_numbers(masked.json)))
        return masked.mentions

    def of_record(self, number: str) -> str:
        """Return the keyed hash under which a record number is indexed."""
        return self._of_records([number.lower().encode(errors="replace")])[0]

    def _of_records(self, numbers: Iterable[bytes]) -> list[str]:
        handles = []
        for number in numbers:
            (hasher := self._record_hasher.copy()).update(number)
            handles.append(hasher.hexdigest()[:HASH_DIGITS])
        return handles

    def of_typed(self, raw: str) -> list[str]:
        """Return every handle that a typed value may be indexed under. A pseudonym gives its own prefix."""
        raw = raw.strip()
        text = viewed(raw)
        spellings = dict.fromkeys(spellings_to_search(text) if text.strip(MASKED) else ())
        shown = PSEUDONYM.fullmatch(f"<{raw.strip('<>')}>")  # a shell makes the brackets a nuisance
        return [*([shown[2]] if shown else []), *map(self._hash, spellings)]
