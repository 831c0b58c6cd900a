"""Loads the keys that mask, seal and open values. `key_folder.py` describes their layout on disk."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, Self

from backtrail.cache import LRUCache
from backtrail.errors import BacktrailError, Denied
from backtrail.log import logger
from backtrail.privacy.key_folder import (
    KEY_BYTES,
    key_files,
    make_private,
    read_key,
    sets_in,
    sync_folder,
    using,
    write_key,
)
from backtrail.privacy.sealing import Opener, Sealer, header_of, key_id, public_key, sealed_for

SealingKind = Literal["vault", "audit"]
KeyKind = Literal["hash"] | SealingKind
KINDS: tuple[KeyKind, ...] = ("hash", "vault", "audit")
_RECENT_SEALERS = 8000  # each batch and each audit intent counts as one
_SEALER_USES = 100


class KeyInfo(NamedTuple):
    kind: str
    id: str
    current: bool  # new data is written under it
    secret_here: bool  # false for a sealing key whose reading half is elsewhere


class ReadingKeys:
    """Opens sealed values with whichever keys a folder has. Never creates a key."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._openers: dict[str, Opener] = {}

    def unseal(self, kind: SealingKind, blob: bytes) -> bytes:
        name = f"{kind}-{sealed_for(blob)}"
        if name not in self._openers:
            files = self._files(f"{name}.key")
            if not files:
                raise Denied(
                    f"The key {name} is missing from {self.folder or 'this host'}, and only it opens this "
                    "value. Set BACKTRAIL_KEYS to the folder that holds it."
                )
            self._openers[name] = Opener(read_key(files[0]))
        return self._openers[name].open(blob)

    def can_open(self, kind: SealingKind) -> bool:
        return bool(self._files(f"{kind}-*.key"))

    def _files(self, pattern: str) -> list[Path]:
        return key_files(self.folder, pattern) if self.folder else []


class Keys(ReadingKeys):
    def __init__(self, current: Mapping[KeyKind, bytes], folder: Path | None = None) -> None:
        super().__init__(folder)
        self.hash_secret = current["hash"]
        self.hash_id = key_id(self.hash_secret)
        self._current = dict(current)
        self._sealers: LRUCache[bytes, Sealer] = LRUCache(_RECENT_SEALERS)
        self._latest_sealers: dict[bytes, tuple[Sealer, int]] = {}
        self._sets = sets_in(folder) if folder else []
        self._files_in_use = self._find_files_in_use()

    @classmethod
    def open(cls, folder: Path) -> Self:
        with using(folder):
            if not sets_in(folder):
                _add_set(folder, 1, KINDS)
            return cls(_current_keys(folder), folder)

    @classmethod
    def of_writer(cls, packed: bytes, folder: Path | None = None) -> Self:
        if len(packed) != len(KINDS) * KEY_BYTES:
            raise BacktrailError("The writer's token is incomplete or was changed. Copy all of it again.")
        return cls(
            {kind: packed[n * KEY_BYTES : (n + 1) * KEY_BYTES] for n, kind in enumerate(KINDS)}, folder
        )

    def for_writer(self) -> bytes:
        """Pack the keys that masking and sealing need, and none that opens a sealed value."""
        self.follow_rotation()
        return b"".join(self._current[kind] for kind in KINDS)

    @property
    def ids(self) -> list[str]:
        return [f"{kind}-{key_id(key)}" for kind, key in self._current.items()]

    def hash_secrets(self) -> list[bytes]:
        """Return the current hash secret, then older ones that stored data may be indexed under."""
        return list(dict.fromkeys([self.hash_secret, *map(read_key, self._files("hash-*.key"))]))

    def sealer(self, kind: SealingKind) -> Sealer:
        """Return a sealer for the current key. One serves many calls, since a write tool waits for it."""
        self.follow_rotation()
        public = self._current[kind]
        sealer, uses = self._latest_sealers.get(public, (None, 0))
        if sealer is None or uses >= _SEALER_USES:
            sealer, uses = Sealer(public), 0
        self._latest_sealers[public] = sealer, uses + 1
        self._sealers.put(sealer.header, sealer)
        return sealer

    def reopen(self, kind: SealingKind, blob: bytes) -> bytes:
        """Open a blob to correct it. One that this process sealed lately needs no reading key."""
        sealer = self._sealers.peek(header_of(blob))
        return sealer.open(blob) if sealer else self.unseal(kind, blob)

    def can_reopen(self, kind: SealingKind, blob: bytes) -> bool:
        return bool(self._sealers.peek(header_of(blob)) or self._files(f"{kind}-{sealed_for(blob)}.key"))

    def missing(self, ids: Iterable[str]) -> list[str]:
        """Return the ids that this host does not know. A key whose reading half was moved is not missing."""
        return sorted(set(ids) - {f"{key.kind}-{key.id}" for key in self.listed()})

    def listed(self) -> list[KeyInfo]:
        secret = {file.stem for file in self._files("*-*.key")}
        names = sorted({*self.ids, *secret, *(file.stem for file in self._files("*-*.pub"))})
        return [
            KeyInfo(kind, name.removeprefix(f"{kind}-"), name in self.ids, name in secret)
            for kind in KINDS
            for name in names
            if name.startswith(f"{kind}-")
        ]

    def follow_rotation(self) -> None:
        """Load rotated sealing keys. The hash secret stays, so that pseudonyms never change during a run."""
        if not self.folder:
            return
        with using(self.folder):
            removed = not all(file.exists() for file in self._files_in_use)
            if removed:
                self._start_anew(self.folder)
            if (sets := sets_in(self.folder)) != self._sets or removed:
                self._current = _current_keys(self.folder) | {"hash": self.hash_secret}
                self._sets, self._files_in_use = sets, self._find_files_in_use()

    def _find_files_in_use(self) -> list[Path]:
        names = (f"{name}.{'key' if name.startswith('hash') else 'pub'}" for name in self.ids)
        return [file for name in names for file in self._files(name)]

    def _start_anew(self, folder: Path) -> None:
        """Make new keys, since nobody could open what the removed ones would go on sealing."""
        if not sets_in(folder):
            _add_set(folder, 1, KINDS)
        # This process goes on masking with its hash secret, so readers need it to search.
        if not self._files(name := f"hash-{self.hash_id}.key"):
            with suppress(FileExistsError):  # another process was first
                write_key(folder / name, self.hash_secret)
        logger.warning(
            "Backtrail: the keys in %s were removed while in use. New values are sealed under new keys. "
            "Earlier values can be opened only with a copy of the old ones. If agents send to this host, "
            "give them new writer tokens, or they go on sealing under the old keys.",
            folder,
        )


def holds_keys(folder: Path) -> bool:
    with using(folder):
        return bool(sets_in(folder))


def rotate_key(folder: Path, kind: KeyKind) -> str:
    """Add a key for new data and return its id. The old key stays, to read what it sealed."""
    before = Keys.open(folder).ids
    with using(folder):
        while Keys.open(folder).ids[KINDS.index(kind)] in before:  # another rotation may take the number
            _add_set(folder, sets_in(folder)[-1] + 1, [kind])
    return Keys.open(folder).ids[KINDS.index(kind)]


def move_reading_keys(folder: Path, target: Path) -> list[str]:
    """Copy all keys to `target`, and delete the reading keys from `folder`, which can then only write."""
    if target.resolve().is_relative_to(folder.resolve()):
        raise BacktrailError(f"{target} is inside the key folder. Name a folder outside it.")
    own = Keys.open(folder)
    if holds_keys(target) and own.missing(Keys.open(target).ids):
        raise BacktrailError(f"{target} holds other keys. Name an empty folder.")
    with using(target):
        make_private(target)
        for file in key_files(folder, "*-*.key") + key_files(folder, "*-*.pub"):
            copy, key = target / file.relative_to(folder), read_key(file)
            if not copy.exists():
                make_private(copy.parent)
                write_key(copy, key)
            if read_key(copy) != key:
                raise BacktrailError(f"{copy} exists and holds another key. Name an empty folder.")
        sync_folder(target)
    reading = key_files(folder, "vault-*.key") + key_files(folder, "audit-*.key")
    with using(folder):
        for file in reading:
            file.unlink()
    return [file.stem for file in reading]


def _current_keys(folder: Path) -> dict[KeyKind, bytes]:
    current = {}
    for kind in KINDS:
        pattern = "hash-*.key" if kind == "hash" else f"{kind}-*.pub"
        files = [file for number in sets_in(folder) for file in sorted((folder / str(number)).glob(pattern))]
        if not files:
            raise Denied(
                f"The key folder {folder} has no {pattern}. Restore it, or set BACKTRAIL_KEYS to an empty "
                "folder to go on under new keys."
            )
        current[kind] = read_key(files[-1])
    return current


def _add_set(folder: Path, number: int, kinds: Iterable[KeyKind]) -> None:
    make_private(folder)
    draft, place = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder)), folder / str(number)
    try:
        for kind in kinds:
            secret = os.urandom(KEY_BYTES)
            named_by = secret if kind == "hash" else public_key(secret)
            write_key(draft / f"{kind}-{key_id(named_by)}.key", secret)
            if kind != "hash":
                write_key(draft / f"{kind}-{key_id(named_by)}.pub", named_by)
        draft.rename(place)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not place.is_dir():  # else another process won, and its keys serve
            raise
    sync_folder(folder)
