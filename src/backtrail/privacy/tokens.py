"""Parses and formats tokens: `bt_SECRET`, or `bt_SECRET.KEYS` for a token that writes."""

import base64
import hashlib
import re
import secrets
from typing import NamedTuple

from backtrail.errors import Denied

# Keys are in base32, whose alphabet survives shells, URLs and a double click.
_TOKEN = re.compile(r"(bt_[0-9a-f]{48})(?:\.([A-Z2-7]{1,4096}))?")


class Token(NamedTuple):
    auth: str  # the only part that is ever sent
    keys: bytes | None = None  # the hash secret and the public keys

    def spelt(self) -> str:
        return f"{self.auth}.{base64.b32encode(self.keys).decode().rstrip('=')}" if self.keys else self.auth


def new_secret() -> str:
    return f"bt_{secrets.token_hex(24)}"


def fingerprint(secret: str) -> str:
    """Return the hash that a store keeps of a secret. 192 random bits need no salt or slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def parse_token(text: str) -> Token:
    malformed = Denied(
        "The token is incomplete. Copy all that `backtrail token create` printed, starting at bt_."
    )
    if not (match := _TOKEN.fullmatch(text.strip())):
        raise malformed
    auth, keys = match.groups()
    try:
        return Token(auth, base64.b32decode(keys + "=" * (-len(keys) % 8)) if keys else None)
    except ValueError:
        raise malformed from None
