"""Raw values, decoded, hashed and scanned once each."""

from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec

from backtrail.cache import LRUCache
from backtrail.llm.messages import Message, is_history, read_message
from backtrail.privacy.known_values import KnownValues
from backtrail.privacy.masker import Masker, Scan
from backtrail.trace.raw import Snapshot
from backtrail.trace.values import canonical, decode, encode, printable

HASH_BYTES = 10
_MESSAGE_BYTES = 8_000_000
_VALUE_BYTES = 300_000
_PART_BYTES = 1200  # what a part weighs beside its snapshot
_MANY_MESSAGES = 100
_LONG_CHATS = 4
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
    _message: Message | None = None

    @property
    def message(self) -> Message:
        if self._message is None:
            self._message = read_message(self.value)
        return self._message


class ParsedHistory:
    """A list of messages, perhaps as one `field` of an object, the `envelope`."""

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
    def news_from(self) -> int:
        """Where the messages start that came after the model last spoke."""
        place = len(self.messages)
        while place and self.messages[place - 1].message.role != "assistant":
            place -= 1
        return place


class _Chat(NamedTuple):
    snapshots: list[Snapshot]
    keys: tuple[str, ...]
    history: ParsedHistory


class ValueParser:
    def __init__(self, secret: bytes, masker: Masker | None = None) -> None:
        """With no masker it only hashes."""
        self._masker = masker
        self._value_hash = blake2b(key=secret[:64], person=b"value", digest_size=HASH_BYTES).copy
        self._link_hash = blake2b(key=secret[:64], person=b"link", digest_size=HASH_BYTES).copy
        # Messages come again turn after turn. Other values do so within moments or never, and held any
        # longer they would only make work for the agent's garbage collector.
        self._messages: LRUCache[object, ParsedValue] = LRUCache(_MESSAGE_BYTES)
        self._values: LRUCache[object, ParsedValue] = LRUCache(_VALUE_BYTES)
        self._long_chats: list[_Chat] = []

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
        """`context` says that this is a model's input, where any list is taken for messages."""
        if isinstance(raw, list):
            return self._history(raw, keys) if raw else self.part(b"[]")
        if context or (len(raw) > _LONG_HISTORY and b'"role"' in raw):
            try:
                return self._history_in(raw, keys, context) or self.part(raw, keys)
            except (msgspec.DecodeError, RecursionError):
                pass
        return self.part(raw, keys)

    def learn_error(self, message: str, memory: KnownValues) -> None:
        with suppress(Exception):  # masking the message meets the same fault, and withholds it
            if self._masker:
                memory.learn(self._masker.scan_error(printable(message)))

    def link(self, *hashes: bytes) -> bytes:
        link = self._link_hash()
        link.update(b"".join(hashes))
        return link.digest()

    def _history_in(self, raw: Snapshot, keys: tuple[str, ...], context: bool) -> ParsedHistory | None:
        if raw.startswith(b"["):
            items = list(map(bytes, _split_list(raw)))
            return self._history(items, keys) if items and (context or _are_messages(items)) else None
        fields = _split_object(raw) if raw.startswith(b"{") else {}
        field = max(sorted(fields), key=lambda name: len(fields[name]), default="")
        inner = bytes(fields.get(field, b""))
        if (
            field in keys
            or not inner.startswith(b"[")
            or not (history := self._history_in(inner, keys, False))
        ):
            return None
        history.field = field
        history.envelope = self.part(encode(fields | {field: None}), keys)
        history.hash = self.link(history.hash, history.envelope.hash, field.encode())
        history.size += history.envelope.size - len("null")
        return history

    def _history(self, snapshots: list[Snapshot], keys: tuple[str, ...]) -> ParsedHistory:
        is_long = len(snapshots) > _MANY_MESSAGES
        earlier = self._continued(snapshots, keys) if is_long else None
        messages, prefixes = (earlier.messages.copy(), earlier.prefixes.copy()) if earlier else ([], [])
        prefix = prefixes[-1] if prefixes else b""
        for snapshot in snapshots[len(messages) :]:
            messages.append(message := self.part(snapshot, keys, lasting=True))
            prefixes.append(prefix := self.link(prefix, message.hash))
        history = ParsedHistory(messages, prefixes)
        if is_long:
            others = [chat for chat in self._long_chats if chat.history is not earlier]
            self._long_chats = [_Chat(snapshots, keys, history), *others][:_LONG_CHATS]
        return history

    def _continued(self, snapshots: list[Snapshot], keys: tuple[str, ...]) -> ParsedHistory | None:
        """One comparison finds a long chat's last turn, where looking up each message would take longer."""
        for chat in self._long_chats:
            if chat.keys == keys and snapshots[: len(chat.snapshots)] == chat.snapshots:
                return chat.history
        return None

    def _read(self, snapshot: Snapshot, keys: tuple[str, ...]) -> ParsedValue:
        value, ordered, scan = None, snapshot, None
        try:
            value = decode(snapshot)
            ordered = canonical(value)
            scan = self._masker.scan(snapshot, keys) if self._masker else None
        except Exception:  # what cannot be masked is kept as size and hash
            pass
        hasher = self._value_hash()
        hasher.update(ordered)
        return ParsedValue(snapshot, value, len(ordered), hasher.digest(), scan)


def _are_messages(items: list[Snapshot]) -> bool:
    return is_history([decode(items[0]), decode(items[-1])])
