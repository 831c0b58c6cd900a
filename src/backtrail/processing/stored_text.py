"""Masks records that are stored already, with values that were found after they were written."""

import re
from functools import cache, partial
from typing import Any, TypeVar, cast

from msgspec import Struct, structs
from msgspec.inspect import LiteralType, StructType, UnionType, type_info

from backtrail.cache import LRUCache
from backtrail.log import log_crash
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.privacy.normalized_text import embedded_json, quoted
from backtrail.privacy.pseudonyms import PSEUDONYM, withheld_in
from backtrail.processing.previews import without_unfinished_value
from backtrail.processing.values import UNMASKABLE
from backtrail.trace.records import PREVIEW_CHARS, Document, Feedback, Source, Span, ToolCall, Value
from backtrail.trace.values import decode, encode

T = TypeVar("T")

_IDS = ("run", "id", "parent", "replay_of", "hash", "text_hash", "history", "hash_key", "process")
_CACHED_BYTES = 4 * 2**20
_CUT = re.compile(r'…(?=(\\*")|$)')  # ends a shortened text, or a shortened argument


class StoredText:
    """Applies one run's or session's known values to masked records. No detector runs."""

    def __init__(self, masker: Masker, known: KnownValues) -> None:
        self._masker, self._known = masker, known
        self._texts: LRUCache[str, tuple[str, frozenset[str]]] = LRUCache(_CACHED_BYTES)
        self._pieces: set[tuple[str | None, str]] = set()  # each figure that was left out, with its span
        self._failures = 0
        self._handles: set[str] = set()

    def spans(self, spans: list[Span]) -> tuple[list[Span], set[str]] | None:
        """Return the masked spans and the handles of their new pseudonyms, or None if nothing changes."""
        masked, handles = self.record(spans)
        if masked == spans:
            return None
        # A retrieval has a copy of each figure that it explains.
        return self._masked(masked) if self._pieces else masked, handles

    def feedback(self, report: Feedback) -> Feedback:
        return structs.replace(report, **{name: self._text(text) for name, text in report.texts.items()})

    def record(self, record: T) -> tuple[T, set[str]]:
        """Return a copy with every text in it masked, and the handles of its new pseudonyms."""
        self._handles = set()
        return self._masked(record), self._handles

    def would_mask(self, record: object) -> bool:
        return self._masked(record) != record

    def withhold(self, snapshot: bytes) -> bytes:
        """Take credentials and confidential text out of a whole value."""
        return self._masker.sealable(self._masker.scan_stored(snapshot), self._known)

    def shows_withheld(self, record: object) -> bool:
        """Return whether a credential or confidential text is readable in a masked record."""
        if not self._known.withholds:
            return False
        before, after = (len(withheld_in(encode(each))) for each in (record, self._masked(record)))
        return after > before

    def has_credential_among(self, words: set[int]) -> bool:
        return self._known.has_credential_among(words)

    def take_failures(self) -> int:
        """Return how many texts were withheld since the last call, because masking them failed."""
        failures, self._failures = self._failures, 0
        return failures

    def _masked(self, value: T) -> T:
        masked: Any = value
        if isinstance(value, str):
            masked = self._text(value)
        elif isinstance(value, Struct):
            texts = ((name, getattr(value, name)) for name in _text_fields(type(value)))
            masked = structs.replace(value, **{name: self._masked(text) for name, text in texts if text})
            if isinstance(value, Span | ToolCall) and value.sources:
                masked.sources = self._without_pieces(value, masked)
        elif isinstance(value, list):
            masked = [self._item(item) for item in value if not self._is_copy_of_a_piece(item)]
        elif isinstance(value, dict):
            masked = {self._text(key): self._item(item) for key, item in value.items()}
        return cast(T, masked)

    def _item(self, item: Any) -> Any:
        """Mask an item of a note or tag, where a number may be private too."""
        if type(item) in (int, float):
            return item if (masked := self._text(str(item))) == str(item) else masked
        return self._masked(item)

    def _without_pieces(self, before: Span | ToolCall, after: Span | ToolCall) -> list[Source]:
        """Return a masked call's sources, without the figures that are pieces of private values."""
        old, new = _traced_value(before), _traced_value(after)
        figures = {source.value for source in before.sources or () if self._is_piece(source.value, old, new)}
        pieces = figures.union(map(self._text, figures))
        if isinstance(before, Span):
            self._pieces.update((before.id, piece) for piece in pieces)
        return [source for source in after.sources or () if source.value not in pieces]

    def _is_piece(self, figure: str, old: Value, new: Value) -> bool:
        """Return whether masking took a figure out of the preview, or might have if that were not cut."""
        masked = self._text(figure)
        if masked in new.preview:
            return False
        is_partly_masked = masked != figure and not PSEUDONYM.fullmatch(masked)
        return figure in old.preview or bool(old.cut and (is_partly_masked or self._known.has_private_text))

    def _is_copy_of_a_piece(self, item: object) -> bool:
        return isinstance(item, Source) and (item.call, item.value) in self._pieces

    def _text(self, text: str) -> str:
        if (found := self._texts.get(text)) is None:
            try:
                found = self._mask(text)
            except Exception as error:  # one text must not keep all other runs from being masked
                log_crash(error)
                self._failures += 1
                found = UNMASKABLE, frozenset()
            self._texts.put(text, found, 300 + 2 * len(text))
        masked, handles = found
        self._handles |= handles
        return masked

    def _mask(self, unchanged: str) -> tuple[str, frozenset[str]]:
        is_full = len(unchanged) == PREVIEW_CHARS and not unchanged.endswith("…")
        text = unchanged + "…" * is_full
        is_json = embedded_json(text) is not None  # and so must stay JSON
        scan = self._masker.scan_stored(text.encode() if is_json else quoted(text))
        scan = self._masker.joined(scan, self._known)
        masked = self._masker.mask(scan, self._known)
        parts = _CUT.split(masked.json.decode() if is_json else decode(masked.json))
        cut = map(partial(without_unfinished_value, self._known), parts[::2], parts[1::2])
        result = "…".join([*cut, parts[-1]])
        return unchanged if result == text else result, masked.handles


def _traced_value(call: Span | ToolCall) -> Value:
    """Return the value that a call's sources are about: a model's answer, or a tool's arguments."""
    value = call.output if isinstance(call, Span) and call.kind == "model" else call.input
    return value or Value("", 0, None)


@cache
def _text_fields(record: type[Struct]) -> list[str]:
    """Return the fields that may hold a user's text: all but ids and those with a fixed set of values."""
    info = type_info(record)
    assert isinstance(info, StructType)
    return [
        field.name
        for field in info.fields
        if field.name not in _IDS or (record, field.name) == (Document, "id")  # that id is the user's own
        for kinds in [field.type.types if isinstance(field.type, UnionType) else [field.type]]
        if not any(isinstance(kind, LiteralType) for kind in kinds)
    ]
