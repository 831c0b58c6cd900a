"""Decodes, hashes and scans raw values, once each."""

from collections.abc import Hashable
from contextlib import suppress
from hashlib import blake2b

import msgspec

from backtrail.cache import LRUCache
from backtrail.llm.messages import is_history
from backtrail.privacy.masker import Masker
from backtrail.privacy.scan import Scan
from backtrail.processing.large_values import scan_start
from backtrail.processing.parsed_histories import Chat, LiveChats, ParsedHistory
from backtrail.processing.parsed_values import ParsedValue
from backtrail.processing.scans import Scans
from backtrail.processing.vault import VAULT_LIMIT
from backtrail.trace.raw import Snapshot
from backtrail.trace.values import MAX_BYTES, canonical, decode, encode, split_list

HASH_BYTES = 10
_MESSAGE_BYTES, _VALUE_BYTES = 8_000_000, 3_000_000  # of memory, for each cache
_LARGEST_CHAT = 160_000_000  # bytes of memory
_LARGEST_HELD = 2**20
_CHAT_START = 200  # bytes, which tell the chats of one run's agents apart
_LONG_HISTORY = 4000  # bytes, from which a history within an object is worth storing message by message
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _ChatTooLarge(Exception):
    pass


class ValueParser:
    def __init__(self, secret: bytes, masker: Masker | None = None) -> None:
        """Without a masker, the parser only hashes."""
        self.masker = masker
        self.chats = LiveChats()
        self._value_hash = blake2b(key=secret[:64], person=b"value", digest_size=HASH_BYTES).copy
        self._link_hash = blake2b(key=secret[:64], person=b"link", digest_size=HASH_BYTES).copy
        # Messages come again turn after turn. Other values do so within moments or never.
        self._messages: LRUCache[object, ParsedValue] = LRUCache(_MESSAGE_BYTES)
        self._values: LRUCache[object, ParsedValue] = LRUCache(_VALUE_BYTES)
        self._scans = Scans(masker) if masker else None
        self._prompts: LRUCache[str, tuple[int, str]] = LRUCache(_VALUE_BYTES)

    def part(self, snapshot: Snapshot, keys: tuple[str, ...] = (), *, lasting: bool = False) -> ParsedValue:
        return self._cached(self._messages if lasting else self._values, snapshot, keys, False)

    def encoded(self, value: object, keys: tuple[str, ...]) -> ParsedValue:
        """Parse a part of a decoded value, without making a second copy of it."""
        return self._cached(self._values, encode(value), keys, False, value)

    def response(self, snapshot: Snapshot, keys: tuple[str, ...]) -> ParsedValue:
        """Parse what a model returned. It is one value, even if it looks like a long history."""
        return self._cached(self._values, snapshot, keys, True)

    def whole(
        self, raw: Snapshot | list[Snapshot], keys: tuple[str, ...], *, context: bool, owner: Hashable = None
    ) -> ParsedValue | ParsedHistory:
        """Parse a value or a history. `context` marks a model's input, where any list counts as messages.

        A history that continues the last one of the same `owner` is read only from where that one ended.
        """
        try:
            if isinstance(raw, list):
                return self._history(raw, keys, True, owner) or self.part(b"[]")
            if context or (len(raw) > _LONG_HISTORY and b'"role"' in raw):
                with suppress(msgspec.DecodeError, RecursionError):
                    return self._history_in(raw, keys, context, owner) or self.part(raw, keys)
            return self.part(raw, keys)
        except _ChatTooLarge:
            pass  # its traceback holds the messages
        return self._too_large(raw if isinstance(raw, list) else [raw], keys)

    def link(self, *hashes: bytes) -> bytes:
        link = self._link_hash()
        link.update(b"".join(hashes))
        return link.digest()

    def text_hash(self, text: str) -> str:
        return self.link(text.encode(errors="replace")).hex()

    def size_and_hash(self, prompt: str) -> tuple[int, str]:
        """Measure a system prompt, which comes again with each turn."""
        if (found := self._prompts.get(prompt)) is None:
            self._prompts.put(
                prompt, found := (len(prompt.encode()), self.text_hash(prompt)), 500 + len(prompt)
            )
        return found

    def scan(self, snapshot: Snapshot, keys: tuple[str, ...]) -> Scan:
        assert self._scans
        return self._scans.of(snapshot, keys)

    def end_batch(self) -> None:
        assert self._scans
        self._scans.end_batch()

    def clear(self) -> None:
        """Free the memory of all that was parsed."""
        self.chats = LiveChats()
        for cache in (self._messages, self._values, self._prompts):
            cache.clear()
        self._scans = Scans(self.masker) if self.masker else None

    def _history_in(
        self, raw: Snapshot, keys: tuple[str, ...], context: bool, owner: Hashable
    ) -> ParsedHistory | None:
        if raw.startswith(b"["):
            return self._history(_to_hold(raw), keys, context, owner)
        fields = _split_object(raw) if raw.startswith(b"{") else {}
        field = max(sorted(fields), key=lambda name: len(fields[name]), default="")
        inner = memoryview(fields.get(field, b""))
        if field in keys or bytes(inner[:1]) != b"[":
            return None
        if history := self._history(_to_hold(inner), keys, False, owner):
            history.field = field
            history.envelope = envelope = self.part(encode(fields | {field: None}), keys)
            history.hash = self.link(history.hash, envelope.hash, field.encode())
            history.size += envelope.size - len("null")
            history.commas += envelope.snapshot.count(b",")
            history.too_large |= envelope.too_large
        return history

    def _history(
        self, sent: Snapshot | list[Snapshot], keys: tuple[str, ...], context: bool, owner: Hashable
    ) -> ParsedHistory | None:
        """Parse a list of messages. Return None if it is empty or, outside a `context`, another list."""
        if not sent:
            return None
        start = (sent[0] if isinstance(sent, list) else sent)[:_CHAT_START]
        chat = self.chats.take(owner, start)
        if chat is None or chat.keys != keys or (added := _added(sent, chat.sent)) is None:
            chat, added = Chat(keys), sent if isinstance(sent, list) else split_list(sent)
        if not (context or _are_messages(chat, added)):
            return None
        if self.masker and sum(map(len, added)) > MAX_BYTES:
            raise _ChatTooLarge
        for snapshot in added:
            message = self._cached(self._messages, snapshot, keys, True)
            chat.append(message, self.link(*chat.prefixes[-1:], message.hash))
            if self.masker and chat.weight > _LARGEST_CHAT:
                raise _ChatTooLarge
        if not chat.messages:
            return None
        if isinstance(sent, list) and isinstance(chat.sent, list):
            chat.sent += [
                message.snapshot for message in chat.messages[len(chat.sent) :]
            ]  # not a second copy
        else:
            chat.sent = sent
        history = ParsedHistory(chat)
        if owner is not None:
            self.chats.put(owner, start, chat)
        return history

    def _cached(
        self,
        cache: LRUCache[object, ParsedValue],
        snapshot: Snapshot,
        keys: tuple[str, ...],
        is_message: bool,
        decoded: object = None,
    ) -> ParsedValue:
        key = (snapshot, keys) if keys else snapshot
        part = cache.get(key)
        if part is None:
            part = self._read(snapshot, keys, is_message, decoded)
            cache.put(key, part, part.weight)
        return part

    def _read(
        self, snapshot: Snapshot, keys: tuple[str, ...], is_message: bool, decoded: object
    ) -> ParsedValue:
        part, ordered = ParsedValue(snapshot, keys), snapshot
        part.too_large = len(snapshot) > VAULT_LIMIT
        try:
            part.value = decode(snapshot) if decoded is None else decoded
            ordered = snapshot if part.too_large else canonical(part.value)
            if self._scans:
                self._scans.add_to(part, is_message)
        except Exception:  # what cannot be masked is kept as size and hash
            pass
        part.size, part.hash = len(ordered), self._hash(ordered)
        return part

    def _too_large(self, messages: list[Snapshot], keys: tuple[str, ...]) -> ParsedValue:
        """Parse only the start of a history, and learn from the rest."""
        assert self.masker
        part = ParsedValue(b"[]", keys)
        part.too_large, part.size, part.hash = True, sum(map(len, messages)), self._hash(*messages)
        with suppress(Exception):
            part.scans = [scan_start(self.masker, decode(messages[0]), messages, keys)]
        return part

    def _hash(self, *pieces: bytes) -> bytes:
        hasher = self._value_hash()
        for piece in pieces:
            hasher.update(piece)
        return hasher.digest()


def _to_hold(json: Snapshot | memoryview) -> Snapshot | list[Snapshot]:
    """Return a list whole, which is quickest to compare, unless it is too large to hold beside its items."""
    return bytes(json) if len(json) <= _LARGEST_HELD else split_list(json)


def _added(sent: Snapshot | list[Snapshot], before: Snapshot | list[Snapshot]) -> list[Snapshot] | None:
    """Return the messages that a history adds to an earlier one, or None if it does not continue it."""
    if isinstance(sent, list):
        return sent[len(before) :] if sent[: len(before)] == before else None
    if isinstance(before, list) or not (before.endswith(b"]") and sent.startswith(memoryview(before)[:-1])):
        return None
    rest = sent[len(before) - 1 :]
    return split_list(b"[" + rest[1:]) if rest.startswith(b",") else [] if rest == b"]" else None


def _are_messages(chat: Chat, added: list[Snapshot]) -> bool:
    items = [message.snapshot for message in (*chat.messages[:1], *chat.messages[-1:])] + added
    return bool(items) and is_history([decode(items[0]), decode(items[-1])])
