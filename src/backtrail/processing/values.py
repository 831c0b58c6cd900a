"""Masks one run's values and texts, and collects the whole values for the vault."""

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, Literal

from msgspec import structs

from backtrail.llm.documents import MAX_DOCUMENTS, RetrievedDocument
from backtrail.llm.messages import as_text, read_message
from backtrail.llm.tool_results import item_count
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.privacy.record_numbers import record_numbers
from backtrail.processing.parsed_spans import Payload
from backtrail.processing.parsed_values import ParsedHistory, ParsedValue, ValueParser
from backtrail.processing.previews import (
    MAX_NEW_MESSAGES,
    NAME_CHARS,
    document_previews,
    preview_of,
    without_history,
)
from backtrail.processing.state import RunState
from backtrail.processing.vault import Unsealed, Vault, VaultValue
from backtrail.provenance.documents import MAX_UNTRACED
from backtrail.store.codec import pack
from backtrail.store.interface import RunPart
from backtrail.trace.records import MESSAGE_CHARS, PREVIEW_CHARS, Source, Span, Value
from backtrail.trace.shortening import CUT, fitted, shortened, shorter_preview
from backtrail.trace.values import decode, encode, printable, snapshot

_LONGEST_PERSONAL = 200
UNMASKABLE = "<withheld: masking failed>"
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
        self.previews = previews
        self.mentions: set[str] = set()
        self.unmaskable = 0
        self._run = run
        self._vault = vault
        self._masked: dict[ParsedValue, bytes | None] = {}
        self._previews: dict[tuple[bytes, int], tuple[str, bool]] = {}
        self._names: dict[str | None, str | None] = {None: None}
        self._kept: dict[str, VaultValue] = {}
        self._histories: list[Unsealed] = []

    def text(self, text: str, most: int = NAME_CHARS, how: TextMasker | None = None) -> str:
        try:
            masked, handles = (how or self.masker.text)(printable(text), self.state.known)
        except Exception:
            self.unmaskable += 1
            return UNMASKABLE
        if handles:
            self.mentions.update(handles)
        return shortened(masked, most)

    def name(self, name: str | None) -> str | None:
        if name not in self._names:
            self._names[name] = self.text(name or "")
        return self._names[name]

    def message(self, text: str) -> str:
        """Mask the text of an error or a rejection."""
        return self.text(text, PREVIEW_CHARS, self.masker.error_text) if self.previews else ""

    def masked(self, part: ParsedValue) -> bytes | None:
        """Return the masked JSON, or None if masking failed."""
        if part not in self._masked:
            self._masked[part] = self._mask(part)
        return self._masked[part]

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
            return self._cut_elsewhere(whole)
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
        masked = self.masked(part) if self.previews and part.message.text else None
        if masked is None:
            return ""
        return (part.message if masked is part.snapshot else read_message(decode(masked))).text

    def text_hash(self, text: str) -> str:
        return self.parser.link(text.encode(errors="replace")).hex()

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

    def _mask(self, part: ParsedValue) -> bytes | None:
        try:
            if part.scan is not None:
                masked = self.masker.mask(part.scan, self.state.known)
                if masked.handles:
                    self.mentions.update(masked.handles)
                if part.hash not in self.state.seen:
                    self.mentions.update(map(self.masker.record_handle, record_numbers(masked.json)))
                self.state.seen.add(part.hash)
                return masked.json
        except Exception:
            pass
        self.unmaskable += 1
        return None

    def _sealable(self, part: ParsedValue) -> bytes:
        try:
            if part.scan is not None:
                return self.masker.sealable(part.scan, self.state.known)
        except Exception:
            self.unmaskable += 1
        raise _Unmaskable

    def _plain(self, part: ParsedValue, room: int, is_state: bool) -> Value:
        masked = self.masked(part)
        if masked is None:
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

    def _cut_elsewhere(self, value: Value) -> Value:
        """Mask and bound a value that arrives as a preview, since anyone may have written it."""
        preview = self.text(value.preview, sys.maxsize) if self.previews else ""
        if value.not_kept == "pressure" and len(value.preview) > PREVIEW_CHARS:
            # This head was cut while raw. What the cut split is at its end, however much masking shrank it.
            sound = [
                len(preview) - _LONGEST_PERSONAL,
                *(found.end() for found in PSEUDONYM.finditer(preview)),
            ]
            preview = preview[: max(0, *sound)]
        if value.not_kept == "pressure" and value.cut is None:
            preview = shortened(preview, PREVIEW_CHARS - 1).removesuffix(CUT) + CUT if preview else ""
            return structs.replace(
                value.without_text(), preview=preview, hash=self.name(value.hash), history=None
            )
        kept = structs.replace(
            value,
            preview=preview,
            hash=self.name(value.hash),
            text_hash=self.name(value.text_hash),
            history=self.name(value.history),
        )
        if len(preview) > MESSAGE_CHARS:
            kept.preview, kept.cut = shorter_preview(kept, MESSAGE_CHARS), True
        kept.system = value.system and structs.replace(value.system, hash=self.text(value.system.hash))
        kept.messages = value.messages and [
            structs.replace(
                each,
                text=self.text(each.text, MESSAGE_CHARS),
                id=self.text(each.id),
                hash=self.name(each.hash),
            )
            for each in value.messages[-MAX_NEW_MESSAGES:]
        ]
        kept.documents = value.documents and [
            structs.replace(
                each,
                id=self.name(each.id),
                source=self.name(each.source),
                text=self.text(each.text, PREVIEW_CHARS),
                holds=each.holds
                and [
                    Source(None, self.text(one.value), "tool", call=self.name(one.call))
                    for one in each.holds[:MAX_UNTRACED]
                ],
                hash=self.name(each.hash),
            )
            for each in value.documents[:MAX_DOCUMENTS]
        ]
        return kept if self.previews else kept.without_text()

    def _history(self, history: ParsedHistory, room: int) -> Value:
        seen = self.state.seen
        if None in [self.masked(part) for part in history.parts if part.hash not in seen]:
            raise _Unmaskable
        preview = self._new_text(history, room) if self.previews and room else ""
        items: int | None = len(history.messages)
        if history.envelope:
            around = decode(self.masked(history.envelope) or b"{}")
            preview = preview and preview_of(encode(around | {self.text(history.field): preview}), room)[0]
            items = None
        value = Value(preview, history.size, history.hash.hex(), items, cut=True)
        if any(part.too_large for part in history.parts):
            value.not_kept = "size"
        else:
            self._keep_history(history)
        return value

    def _keep_history(self, history: ParsedHistory) -> None:
        messages_hash = history.prefixes[-1]
        if messages_hash not in self.state.sealed:
            base = self._vault.base_for(history.prefixes)
            if self.state.scope.withheld_elsewhere and base[1] != self._run:
                base = 0, None  # the store may have had to empty that entry
            added = [self._sealable(message) for message in history.messages[base[0] :]]
            self._histories.append(self._vault.history(self._run, history.prefixes, base, added))
            self.state.sealed.add(messages_hash)
        if history.envelope and history.hash not in self.state.sealed:
            self._keep(
                history.hash, VaultValue(self._sealable(history.envelope), messages_hash.hex(), history.field)
            )

    def _new_text(self, history: ParsedHistory, room: int) -> str:
        """Return the words of the messages since the model's last turn, or else of the last message."""
        news = history.messages[history.new_from :] or history.messages[-1:]
        news = [part for part in news if part.message.role != "system"] or news
        if words := "\n".join(filter(None, map(self.words_of, news))):
            return shortened(words, room)
        return "" if news[-1].message.results else preview_of(self.masked(news[-1]) or b'""', room)[0]


def withheld(whole: ParsedValue | ParsedHistory | Value, why: Literal["confidential", "masking"]) -> Value:
    handle = whole.hash.hex() if isinstance(whole.hash, bytes) else whole.hash
    return Value("", whole.size, handle, not_kept=why, cut=True)
