"""Masks one run's values and texts, and collects the whole values for the vault."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from operator import attrgetter, is_
from typing import Any, Literal

from backtrail.llm.documents import RetrievedDocument
from backtrail.llm.messages import Message, as_text, read_message
from backtrail.llm.tool_results import item_count
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.privacy.normalized_text import embedded_json
from backtrail.privacy.scan import Masked, Scan
from backtrail.processing.given_values import mask_given_value
from backtrail.processing.message_pieces import is_generated_id
from backtrail.processing.parsed_histories import ParsedHistory
from backtrail.processing.parsed_spans import Payload
from backtrail.processing.parsed_values import ParsedValue
from backtrail.processing.previews import (
    NAME_CHARS,
    document_previews,
    preview_of,
    without_history,
)
from backtrail.processing.state import RunState
from backtrail.processing.value_parser import ValueParser
from backtrail.processing.vault import Unsealed, Vault, VaultValue
from backtrail.store.codec import pack
from backtrail.store.interface import RunPart
from backtrail.trace.records import PREVIEW_CHARS, Span, Value
from backtrail.trace.shortening import fitted, shortened
from backtrail.trace.values import decode, encode, printable, snapshot

UNMASKABLE = "<withheld: masking failed>"
_snapshot_of = attrgetter("snapshot")
TextMasker = Callable[[str, KnownValues], tuple[str, Collection[str]]]


class _Unmaskable(Exception):
    pass


class ValueRedactor:
    """Masks the values of one run in one batch. Everything is masked first and cut afterwards."""

    def __init__(
        self, run: str, state: RunState, masker: Masker, parser: ValueParser, vault: Vault, previews: bool
    ) -> None:
        self.state = state
        self.masker = masker
        self.parser = parser
        self.text_hash = parser.text_hash
        self.previews = previews
        self.mentions: set[str] = set()
        self._run = run
        self._vault = vault
        self._masked: dict[Scan, Masked] = {}
        self._failed: set[object] = set()
        self._previews: dict[tuple[bytes, int], tuple[str, bool]] = {}
        self._names: dict[str | None, str | None] = {None: None}
        self._kept: dict[str, VaultValue] = {}
        self._histories: list[Unsealed] = []

    @property
    def unmaskable(self) -> int:
        """How many values and texts were withheld because masking them failed."""
        return len(self._failed)

    def text(self, text: str, most: int = NAME_CHARS, how: TextMasker | None = None) -> str:
        try:
            masked, handles = (how or self.masker.text)(printable(text), self.state.known)
        except Exception:
            self._failed.add(text)
            return UNMASKABLE
        if handles:
            self.mentions.update(handles)
        return shortened(masked, most)

    def name(self, name: str | None) -> str | None:
        if name not in self._names:
            self._names[name] = self.text(name or "")
        return self._names[name]

    def id(self, id: str | None) -> str | None:
        """Mask the id of a call or a response, and index it, so that a provider's logs lead to the run."""
        may_be_private = self.state.known.has_free_text or self.masker.has_own_patterns
        if id and id not in self._names:
            masked = self._names[id] = id if is_generated_id(id) and not may_be_private else self.text(id)
            self.mentions.add(self.masker.handles.of_record(masked))
        return id and self._names[id]

    def message(self, text: str) -> str:
        """Mask the text of an error or a rejection."""
        return self.text(text, PREVIEW_CHARS, self.masker.error_text) if self.previews else ""

    def masked(self, part: ParsedValue) -> bytes | None:
        """Return the masked JSON, or None if masking failed."""
        try:
            return self._masked_whole(part, self._masked_pieces(part))
        except Exception:
            self._failed.add(part)
            return None

    def fields(self, part: ParsedValue, room: int) -> dict[str, Any]:
        masked = self.masked(part) or b"{}"
        fields: dict[str, Any] = decode(masked)
        if len(masked) > room:
            fields = fitted(fields, room)
        try:
            pack(fields)
        except OverflowError:  # a store's integers have 64 bits
            return {key: as_text(value) for key, value in fields.items()}
        return fields

    def value(
        self, whole: Payload, room: int = PREVIEW_CHARS, stand_in: bool = False, *, is_state: bool = False
    ) -> Value | None:
        """Describe a value in `room` characters. `is_state` says that it may repeat the conversation."""
        if whole is None:
            return None
        if isinstance(whole, Value):
            return mask_given_value(whole, self)
        try:
            value = (
                self._history(whole, room)
                if isinstance(whole, ParsedHistory)
                else self._plain(whole, room, is_state)
            )
        except _Unmaskable:
            return withheld(whole, "masking")
        value.stand_in = stand_in
        return value

    def add_documents(
        self, value: Value | None, whole: Payload, documents: Sequence[RetrievedDocument]
    ) -> None:
        if value and documents and self.previews and isinstance(whole, ParsedValue):
            value.documents = (
                document_previews(documents, self.masked(whole) or b"[]", self.text_hash) or None
            )

    def words_of(self, part: ParsedValue) -> str:
        """Return the masked text of one message."""
        text = part.message.text if self.previews else ""
        return text and (self.masked_words(part, text, read_message) or "")

    def masked_words(self, part: ParsedValue, text: str, read: Callable[[Any], Message]) -> str | None:
        """Mask the `text` that `read` finds in a message or a response. Return None if masking failed."""
        try:
            pieces = self._masked_pieces(part)
            if not part.scan_whole or self.state.known.has_free_text:
                whole = self._masked_whole(part, pieces)
                return text if whole is part.snapshot else read(decode(whole)).text
            inner = embedded_json(text)
            scan = self.parser.scan(inner or encode(text), part.keys)
            if (masked := self._mask(scan)) is scan.snapshot:
                return text
            return masked.decode() if inner else str(decode(masked))
        except Exception:
            self._failed.add(part)
            return None

    def keep_aside(self, handle: str, value: object) -> None:
        """Store a value in the vault without giving it a place in the trace."""
        part = self.parser.part(snapshot(value)[0])
        if not part.too_large:
            with suppress(_Unmaskable):
                self._kept[handle] = VaultValue(self._sealable(part))

    def part(self, spans: list[Span]) -> RunPart:
        """Return the run's part of the batch: its masked spans and its sealed values."""
        entries = self._histories
        if self._kept:
            # Named by its content, so that a batch sent twice adds nothing.
            entry_id = self.parser.link(*sorted(map(str.encode, self._kept))).hex()
            entries = [*entries, Unsealed(self._run, entry_id, self._kept)]
        return RunPart(self._run, spans, list(map(self._vault.seal, entries)), list(self.mentions))

    def _mask(self, scan: Scan) -> bytes:
        if (masked := self._masked.get(scan)) is None:
            masked = self.masker.mask(scan, self.state.known)
            self.mentions |= self.masker.handles.mentions(masked)
            self._masked[scan] = masked
        return masked.json

    def _masked_pieces(self, part: ParsedValue) -> list[bytes]:
        """Mask each piece of a value, and note what it mentions."""
        try:
            if part.scans:
                return list(map(self._mask, part.scans))
        except Exception:
            pass
        self._failed.add(part)
        raise _Unmaskable

    def _masked_whole(self, part: ParsedValue, pieces: list[bytes]) -> bytes:
        if not part.scan_whole:
            return pieces[0]
        # Free text may span the spacing and the ids that pieces leave out, so only the whole can show it.
        if not self.state.known.has_free_text:
            if _are_unchanged(pieces, part):
                return part.snapshot
            if type(part.value) is str:
                return encode(pieces[0].decode())
        assert part.scan
        return self._mask(part.scan)

    def _sealable(self, part: ParsedValue) -> bytes:
        known = self.state.known
        try:
            if part.scan_whole and not known.withholds:
                pieces = [self.masker.sealable(scan, known) for scan in part.scans]
                if _are_unchanged(pieces, part):
                    return part.snapshot
            if part.scan is not None:
                return self.masker.sealable(part.scan, known)
        except Exception:
            self._failed.add(part)
        raise _Unmaskable

    def _plain(self, part: ParsedValue, room: int, is_state: bool) -> Value:
        pieces = self._masked_pieces(part)
        # A long text that holds JSON is shown as that JSON, like the tool result that repeats it.
        is_long_text = type(part.value) is str and len(part.value) > room and not is_state
        as_piece = (is_long_text or not room) and not self.state.known.has_free_text
        if (masked := pieces[0] if as_piece else self.masked(part)) is None:
            raise _Unmaskable
        shown = without_history(masked) if is_state else masked
        preview, cut = self._preview(shown, room)
        cut = cut or shown is not masked or part.too_large
        value = Value(preview, part.size, part.hash.hex(), item_count(part.value), cut=cut)
        if part.too_large:
            value.not_kept = "size"
        elif part.hash not in self.state.sealed:
            self._keep(part.hash, VaultValue(self._sealable(part)))
        return value

    def _preview(self, masked: bytes, room: int) -> tuple[str, bool]:
        if not (self.previews and room):
            return "", True
        if (masked, room) not in self._previews:  # a reply is in its call's span and in the next turn's
            self._previews[masked, room] = preview_of(masked, room)
        return self._previews[masked, room]

    def _keep(self, handle: bytes, kept: VaultValue) -> None:
        self.state.sealed.add(handle)
        self._kept[handle.hex()] = kept

    def _history(self, history: ParsedHistory, room: int) -> Value:
        self._index_history(history)
        preview = self._new_text(history, room) if self.previews and room else ""
        items: int | None = history.count
        if history.envelope:
            if (around := self.masked(history.envelope)) is None:
                raise _Unmaskable
            if preview:
                preview = preview_of(encode(decode(around) | {self.text(history.field): preview}), room)[0]
            items = None
        value = Value(preview, history.size, history.hash.hex(), items, cut=True)
        if history.too_large:
            value.not_kept = "size"
        else:
            self._keep_history(history)
        return value

    def _index_history(self, history: ParsedHistory) -> None:
        """Note what a history's messages mention. Those that an earlier turn had are not masked again."""
        chat, state = history.chat, self.state
        start = history.longest_prefix_in(state.indexed)
        if not start:  # the session's earlier runs have gone through it, unless more is known by now
            if chat.masked_under is not state.known.state or chat.indexed > history.count:
                chat.indexed, chat.mentions, chat.masked_under = 0, set(), state.known.state
            start = chat.indexed
            self.mentions |= chat.mentions
        added = history.since(start)
        for part in added:
            self._masked_pieces(part)
        if state.session and start <= chat.indexed:
            chat.mentions.update(
                *[self._masked[scan].mentions or () for part in added for scan in part.scans]
            )
            chat.indexed = max(chat.indexed, history.count)
        state.indexed.add(history.messages_hash)

    def _keep_history(self, history: ParsedHistory) -> None:
        messages_hash, prefixes = history.messages_hash, history.chat.prefixes
        if messages_hash not in self.state.sealed:
            base = self._vault.base_for(prefixes, history.count)
            if self.state.scope.withheld_elsewhere and base[1] != self._run:
                base = 0, None  # the store may have had to empty that entry
            added = list(map(self._sealable, history.since(base[0])))
            self._histories.append(self._vault.history(self._run, prefixes, base, added))
            self.state.sealed.add(messages_hash)
        if history.envelope and history.hash not in self.state.sealed:
            self._keep(
                history.hash, VaultValue(self._sealable(history.envelope), messages_hash.hex(), history.field)
            )

    def _new_text(self, history: ParsedHistory, room: int) -> str:
        """Return the words of the messages since the model's last turn, or else of the last message."""
        news = history.since(min(history.new_from, history.count - 1))
        news = [part for part in news if part.message.role != "system"] or news
        if words := "\n".join(filter(None, map(self.words_of, news))):
            return shortened(words, room)
        return "" if news[-1].message.results else preview_of(self.masked(news[-1]) or b'""', room)[0]


def _are_unchanged(pieces: list[bytes], part: ParsedValue) -> bool:
    return all(map(is_, pieces, map(_snapshot_of, part.scans)))


def withheld(whole: ParsedValue | ParsedHistory | Value, why: Literal["confidential", "masking"]) -> Value:
    handle = whole.hash.hex() if isinstance(whole.hash, bytes) else whole.hash
    return Value("", whole.size, handle, not_kept=why, cut=True)
