"""Seals whole values for the vault or the audit log.

A host without the reading key cannot search what it has sealed for a credential that is found later. It
therefore labels each blob with hashes of its words, encrypted under the hash key like the known values.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import msgpack

from backtrail.privacy.normalized_text import NormalizedText
from backtrail.privacy.sealing import label_of, with_label
from backtrail.privacy.word_hashes import word_hashes
from backtrail.processing.known_records import RecordCipher
from backtrail.store.codec import compress, pack

if TYPE_CHECKING:
    from backtrail.privacy.keys import Keys, SealingKind

EXPOSED = -1
"""Among the words of a label, says that previews showed a credential before an agent's host masked them."""


class ValueSealer:
    def __init__(self, keys: "Keys", kind: "SealingKind") -> None:
        self._sealer = keys.sealer(kind)
        self._cipher = None if keys.can_open(kind) else RecordCipher(keys)

    def seal(self, content: bytes, snapshots: Iterable[bytes]) -> bytes:
        """Compress and seal `content`, which holds these snapshots."""
        blob = self._sealer.seal(compress(content))
        if self._cipher is None:
            return blob
        plain = NormalizedText(b" ".join(snapshots)).plain.encode("latin-1")
        return with_label(blob, self._cipher.encrypt(pack(word_hashes(plain))))


def marked_as_exposed(blob: bytes, cipher: RecordCipher) -> bytes:
    words = words_in(blob, cipher)
    return blob if EXPOSED in words else with_label(blob, cipher.encrypt(pack(sorted({EXPOSED, *words}))))


def words_in(blob: bytes, cipher: RecordCipher) -> set[int]:
    """Return the word hashes of a sealed blob. There are none if its writer could open it."""
    packed = cipher.decrypt(label_of(blob))
    return msgpack.decode(packed, type=set[int]) if packed else set()
