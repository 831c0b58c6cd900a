"""Decodes, hashes and scans raw values, once each."""

from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec

from backtrail.cache import LRUCache
from backtrail.llm.messages import Message, is_history, read_message
from backtrail.privacy.masker import Masker, Scan
from backtrail.processing.large_values import scan_value
from backtrail.trace.raw import Snapshot
from backtrail.trace.values import canonical, decode, encode

HASH_BYTES = 10
_MESSAGE_BYTES = 8_000_000
_VALUE_BYTES = 300_000
_PART_BYTES = 1200  # what a part weighs beside its snapshot
_MANY_MESSAGES = 100
_LONG_HISTORIES = 4
_LONG_HISTORY = 4000  # bytes, from which a history within an object is worth storing message by message
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ParsedValue(msgspec.Struct, eq=False, gc=False):
    """A value, or one message of a history."""

    snapshot: Snapshot
    value: Any
    size: int
    hash: bytes
    scan: Scan | None  # None where masking it failed
    too_large: bool = False  # for the vault; its scan then covers only its start
    _message: Message | None = None

    @property
    def message(self) -> Message:
        if self._message is None:
            self._message = read_message(self.value)
        return self._message


class ParsedHistory:
    """A list of messages. If the list is one `field` of an object, `envelope` is the rest of that object."""

    __slots__ = ("envelope", "field", "hash", "messages", "prefixes", "size")

    def __init__(self, messages: list[ParsedValue], prefixes: list[bytes]) -> None:
        self.messages = messages
        self.prefixes = prefixes  # the hash of the first message, of the first two, and so on
        self.hash = prefixes[-1]
        self.size = sum([message.size for message in messages]) + len(messages) + 1
        self.envelope: ParsedValue | None = None
        self.field = ""

    @property
    def parts(self) -> list[ParsedValue]:
        return [*self.messages, self.envelope] if self.envelope else self.messages

    @property
    def new_from(self) -> int:
        """The index of the first message after the model's last turn."""
        place = len(self.messages)
        while place and self.messages[place - 1].message.role != "assistant":
            place -= 1
        return place


class _LongHistory(NamedTuple):
    snapshots: list[Snapshot]
    keys: tuple[str, ...]
    history: ParsedHistory


class ValueParser:
    def __init__(self, secret: bytes, masker: Masker | None = None) -> None:
        """Without a masker, the parser only hashes."""
        self.masker = masker
        self._value_hash = blake2b(key=secret[:64], person=b"value", digest_size=HASH_BYTES).copy
        self._link_hash = blake2b(key=secret[:64], person=b"link", digest_size=HASH_BYTES).copy
        # Messages come again turn after turn. Other values do so within moments or never, and held any
        # longer they would only make work for the agent's garbage collector.
        self._messages: LRUCache[object, ParsedValue] = LRUCache(_MESSAGE_BYTES)
        self._values: LRUCache[object, ParsedValue] = LRUCache(_VALUE_BYTES)
        self._long_histories: list[_LongHistory] = []

    def part(self, snapshot: Snapshot, keys: tuple[str, ...] = (), *, lasting: bool = False) -> ParsedValue:
        cache = self._messages if lasting else self._values
        key, weight = (snapshot, keys) if keys else snapshot, len(snapshot) + _PART_BYTES
        part = cache.get(key, weight)
        if part is None:
            part = self._read(snapshot, keys)
            if weight < _MESSAGE_BYTES:
                cache.put(key, part, weight)
        return part

    def whole(
        self, raw: Snapshot | list[Snapshot], keys: tuple[str, ...], *, context: bool
    ) -> ParsedValue | ParsedHistory:
        """Parse a value or a history. `context` marks a model's input, where any list counts as messages."""
        if isinstance(raw, list):
            return self._history(raw, keys) if raw else self.part(b"[]")
        if context or (len(raw) > _LONG_HISTORY and b'"role"' in raw):
            try:
                return self._history_in(raw, keys, context) or self.part(raw, keys)
            except (msgspec.DecodeError, RecursionError):
                pass
        return self.part(raw, keys)

    def link(self, *hashes: bytes) -> bytes:
        link = self._link_hash()
        link.update(b"".join(hashes))
        return link.digest()

    def _history_in_list(
        self, raw: Snapshot | memoryview, keys: tuple[str, ...], context: bool
    ) -> ParsedHistory | None:
        items = list(map(bytes, _split_list(raw)))
        return self._history(items, keys) if items and (context or _are_messages(items)) else None

    def _history_in(self, raw: Snapshot, keys: tuple[str, ...], context: bool) -> ParsedHistory | None:
        if raw.startswith(b"["):
            return self._history_in_list(raw, keys, context)
        fields = _split_object(raw) if raw.startswith(b"{") else {}
        field = max(sorted(fields), key=lambda name: len(fields[name]), default="")
        inner = memoryview(fields.get(field, b""))
        if (
            field in keys
            or bytes(inner[:1]) != b"["
            or not (history := self._history_in_list(inner, keys, False))
        ):
            return None
        history.field = field
        history.envelope = self.part(encode(fields | {field: None}), keys)
        history.hash = self.link(history.hash, history.envelope.hash, field.encode())
        history.size += history.envelope.size - len("null")
        return history

    def _history(self, snapshots: list[Snapshot], keys: tuple[str, ...]) -> ParsedHistory:
        is_long = len(snapshots) > _MANY_MESSAGES or sum(map(len, snapshots)) > _MESSAGE_BYTES // 2
        earlier = self._continued(snapshots, keys) if is_long else None
        messages, prefixes = (earlier.messages.copy(), earlier.prefixes.copy()) if earlier else ([], [])
        prefix = prefixes[-1] if prefixes else b""
        for snapshot in snapshots[len(messages) :]:
            messages.append(message := self.part(snapshot, keys, lasting=True))
            prefixes.append(prefix := self.link(prefix, message.hash))
        history = ParsedHistory(messages, prefixes)
        if is_long:
            others = [chat for chat in self._long_histories if chat.history is not earlier]
            held = [message.snapshot for message in messages]  # and not a second copy of each
            self._long_histories = [_LongHistory(held, keys, history), *others][:_LONG_HISTORIES]
        return history

    def _continued(self, snapshots: list[Snapshot], keys: tuple[str, ...]) -> ParsedHistory | None:
        """Return the long history that this one extends. One comparison beats looking up each message."""
        for chat in self._long_histories:
            if chat.keys == keys and snapshots[: len(chat.snapshots)] == chat.snapshots:
                return chat.history
        return None

    def _read(self, snapshot: Snapshot, keys: tuple[str, ...]) -> ParsedValue:
        value, ordered, scan, too_large = None, snapshot, None, False
        try:
            value = decode(snapshot)
            ordered = canonical(value)
            if self.masker:
                scan, too_large = scan_value(self.masker, value, snapshot, keys)
        except Exception:  # what cannot be masked is kept as size and hash
            pass
        hasher = self._value_hash()
        hasher.update(ordered)
        return ParsedValue(snapshot, value, len(ordered), hasher.digest(), scan, too_large)


def _are_messages(items: list[Snapshot]) -> bool:
    return is_history([decode(items[0]), decode(items[-1])])
