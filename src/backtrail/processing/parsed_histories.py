"""Holds the histories of live chats, so that a turn costs only what it adds to the one before."""

from collections.abc import Collection, Hashable

from backtrail.llm.messages import Message
from backtrail.llm.pairing import start_of_turn
from backtrail.native import plain_lock
from backtrail.processing.parsed_values import ParsedValue
from backtrail.provenance.context import ContextIndex
from backtrail.trace.raw import Snapshot

_CHATS_BYTES = 32_000_000
_FEWEST_CHATS, _FEWEST_CHATS_BYTES = 4, 100_000_000  # so many chats get more room


class Chat:
    """The messages of a conversation, and how far each stage has got with them. It only ever grows."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys
        self.sent: Snapshot | list[Snapshot] = []  # the latest history, as it arrived
        self.messages: list[ParsedValue] = []
        self.prefixes: list[bytes] = []  # the hash of the first message, of the first two, and so on
        self.size = 1
        self.weight = 0  # in bytes of memory
        self.commas = 0  # which is about how many values it has
        self.too_large = False
        self.context = ContextIndex()
        self.learnt = 0  # how many messages the scope's known values have been learnt from
        self.indexed = 0  # how many `mentions` covers
        self.mentions: set[str] = set()
        self.masked_under: object = None  # the state of the known values when `mentions` was begun

    def append(self, message: ParsedValue, prefix: bytes) -> None:
        self.messages.append(message)
        self.prefixes.append(prefix)
        self.size += message.size + 1
        self.weight += message.weight
        self.commas += message.snapshot.count(b",")
        self.too_large |= message.too_large


class ParsedHistory:
    """The first `count` messages of a chat. If they are one `field` of an object, `envelope` is the rest."""

    __slots__ = ("chat", "commas", "count", "envelope", "field", "hash", "messages_hash", "size", "too_large")

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.count = len(chat.messages)
        self.hash = self.messages_hash = chat.prefixes[-1]
        self.size, self.commas, self.too_large = chat.size, chat.commas, chat.too_large
        self.envelope: ParsedValue | None = None
        self.field = ""

    def since(self, start: int) -> list[ParsedValue]:
        return self.chat.messages[start : self.count]

    def since_turn(self, place: int) -> list[Message]:
        """Return the messages from the model's turn whose calls the message at `place` may answer."""
        start = start_of_turn(lambda at: self.chat.messages[at].message.role, place)
        return [part.message for part in self.since(start)]

    def longest_prefix_in(self, hashes: Collection[bytes]) -> int:
        """Return how many messages the longest of these histories has that this one starts with."""
        count, prefixes = self.count if hashes else 0, self.chat.prefixes
        while count and prefixes[count - 1] not in hashes:
            count -= 1
        return count

    @property
    def new_from(self) -> int:
        """The index of the first message after the model's last turn."""
        place, messages = self.count, self.chat.messages
        while place and messages[place - 1].message.role != "assistant":
            place -= 1
        return place


class LiveChats:
    """The latest chats of each run or session, bounded in bytes. The least recently used go first."""

    def __init__(self) -> None:
        self._lock = plain_lock()
        self._chats: dict[Hashable, dict[bytes, Chat]] = {}
        self._weight = 0

    def take(self, owner: Hashable, start: bytes) -> Chat | None:
        """Remove and return the owner's chat that starts so. No other thread can then add to it."""
        with self._lock:
            chat = self._chats.get(owner, {}).pop(start, None)
            self._weight -= chat.weight if chat else 0
            return chat

    def put(self, owner: Hashable, start: bytes, chat: Chat) -> None:
        with self._lock:
            own = self._chats[owner] = self._chats.pop(owner, {})
            if start in own or len(own) >= _FEWEST_CHATS:
                self._weight -= own.pop(start if start in own else next(iter(own))).weight
            own[start] = chat
            self._weight += chat.weight
            while self._weight > (_CHATS_BYTES if len(self._chats) > _FEWEST_CHATS else _FEWEST_CHATS_BYTES):
                self._drop(next(iter(self._chats)))

    def drop(self, owner: Hashable) -> None:
        with self._lock:
            self._drop(owner)

    def _drop(self, owner: Hashable) -> None:
        self._weight -= sum([chat.weight for chat in self._chats.pop(owner, {}).values()])
