"""Computes keyed hashes of personal values, and the pseudonyms that show their first digits."""

import re
from collections.abc import Callable
from hashlib import blake2b

SHOWN = 10  # hex digits of a handle in its pseudonym
PSEUDONYM = re.compile(rf"<([a-z][a-z0-9_]{{0,39}}):([0-9a-f]{{{SHOWN}}})>")
withheld_in = re.compile(rb"<(?:secret|confidential):(?!0{10})").findall
"""Finds the pseudonyms of values that even the vault does not have. An eval case's blanks are zeros."""


def pseudonym(kind: str, handle: str) -> str:
    return f"<{kind}:{handle[:SHOWN]}>"


def keyed_hash(secret: bytes) -> Callable[[str], str]:
    """Return a function that maps a value's canonical spelling to its handle of 32 hex digits."""
    new_hasher = keyed_hasher(secret).copy

    def handle(spelling: str) -> str:
        hasher = new_hasher()
        hasher.update(spelling.encode(errors="replace"))
        return hasher.hexdigest()

    return handle


def keyed_hasher(secret: bytes) -> blake2b:
    return blake2b(key=blake2b(secret).digest(), digest_size=16, person=b"pseudonym")
