"""Turns personal data and credentials in a snapshot into keyed pseudonyms."""

import re
from collections.abc import Collection, Iterable
from hashlib import blake2b

from msgspec import Struct

from backtrail.settings import Privacy

_EMAIL = re.compile(rb"(?<![\w.+\\-])[\w.+-]{1,64}@[A-Za-z0-9.-]{1,200}\.[A-Za-z]{2,20}")


class Scan(Struct):
    snapshot: bytes
    handles: frozenset[str]


class Masked(Struct):
    json: bytes
    handles: frozenset[str]


class Memory:
    def learn(self, scan: Scan) -> None: ...

    def add_sensitive(self, values: Iterable[str]) -> None: ...

    def withhold(self, snapshot: bytes) -> None: ...


class Masker:
    def __init__(self, secret: bytes, privacy: Privacy) -> None:
        self._secret = secret

    def _hash(self, raw: bytes) -> str:
        return blake2b(raw.lower(), key=self._secret[:64], digest_size=16).hexdigest()

    def scan(self, snapshot: bytes, keys: tuple[str, ...] = ()) -> Scan:
        found = _EMAIL.findall(snapshot) if b"@" in snapshot else ()
        return Scan(snapshot, frozenset(map(self._hash, found)))

    def mask(self, scan: Scan, memory: Memory) -> Masked:
        if not scan.handles:
            return Masked(scan.snapshot, scan.handles)
        masked = _EMAIL.sub(lambda found: f"<email:{self._hash(found[0])[:10]}>".encode(), scan.snapshot)
        return Masked(masked, scan.handles)

    def sealable(self, scan: Scan, memory: Memory) -> bytes:
        return scan.snapshot

    def text(self, text: str, memory: Memory) -> tuple[str, Collection[str]]:
        masked = self.mask(self.scan(text.encode(errors="replace")), memory)
        return masked.json.decode(), masked.handles

    def error_text(self, text: str, memory: Memory) -> tuple[str, Collection[str]]:
        return self.text(text, memory)

    def identity(self, value: str, memory: Memory) -> tuple[str, Collection[str]]:
        handle = self._hash(value.encode())
        return f"<{'email' if '@' in value else 'user'}:{handle[:10]}>", [handle]

    def handles(self, raw: str) -> list[str]:
        return [self._hash(raw.encode())]
