"""Public-key sealing: X25519, HKDF-SHA256 and AES-256-GCM.

A blob is a header (format, key id, the sealer's one-time public key), a nonce and the ciphertext. A label
may come before it, as another format byte, the label's length and the label. The key does not cover that.
"""

import hashlib
import os
from functools import lru_cache

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from backtrail.errors import BacktrailError
from backtrail.privacy.key_folder import KEY_BYTES

_FORMAT, _LABELLED = b"\x01", b"\x02"
_LABEL_START = len(_LABELLED) + 4
_ID_BYTES = 4
_ID_END = len(_FORMAT) + _ID_BYTES
_HEADER_END = _ID_END + KEY_BYTES
_NONCE_BYTES = 12
_NONCE_END = _HEADER_END + _NONCE_BYTES


def key_id(key: bytes) -> str:
    """Return an id for a public key or a hash secret that does not reveal it."""
    return hashlib.sha256(b"backtrail key id" + key).digest()[:_ID_BYTES].hex()


def public_key(private: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def with_label(blob: bytes, label: bytes) -> bytes:
    return _LABELLED + len(label).to_bytes(4) + label + blob[_label_end(blob) :]


def label_of(blob: bytes) -> bytes:
    return blob[_LABEL_START : _label_end(blob)]


def _label_end(blob: bytes) -> int:
    return _LABEL_START + int.from_bytes(blob[1:_LABEL_START]) if blob.startswith(_LABELLED) else 0


def _decrypt(cipher: AESGCM, blob: bytes) -> bytes:
    blob = blob[_label_end(blob) :]
    return cipher.decrypt(blob[_HEADER_END:_NONCE_END], blob[_NONCE_END:], None)


def sealed_for(blob: bytes) -> str:
    """Return the id of the key that opens the blob."""
    return header_of(blob)[len(_FORMAT) : _ID_END].hex()


def header_of(blob: bytes) -> bytes:
    start = _label_end(blob)
    return blob[start : start + _HEADER_END]


class Sealer:
    """Seals many values with one key agreement, which is the slow part. Safe across threads and forks."""

    def __init__(self, public: bytes) -> None:
        one_time = X25519PrivateKey.generate()
        self.header = _FORMAT + bytes.fromhex(key_id(public)) + one_time.public_key().public_bytes_raw()
        self._cipher = _agree(one_time, public, self.header + public)

    def seal(self, plain: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return self.header + nonce + self._cipher.encrypt(nonce, plain, None)

    def open(self, blob: bytes) -> bytes:
        """Open a blob that this very sealer made."""
        return _decrypt(self._cipher, blob)


class Opener:
    def __init__(self, private: bytes) -> None:
        key, public = X25519PrivateKey.from_private_bytes(private), public_key(private)
        self._cipher_for = lru_cache(256)(lambda header: _agree(key, header[_ID_END:], header + public))

    def open(self, blob: bytes) -> bytes:
        try:
            return _decrypt(self._cipher_for(header_of(blob)), blob)
        except (InvalidTag, ValueError) as error:
            raise BacktrailError("A sealed value was damaged or altered. Read it from a backup.") from error


def _agree(own: X25519PrivateKey, other: bytes, context: bytes) -> AESGCM:
    shared = own.exchange(X25519PublicKey.from_public_bytes(other))
    return AESGCM(HKDF(SHA256(), KEY_BYTES, salt=None, info=b"backtrail seal" + context).derive(shared))
