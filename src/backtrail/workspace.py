"""Opens the keys, the store and the pipeline that a set of settings names, each when first needed."""

import math
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.extras import needing_extra
from backtrail.log import warn_once
from backtrail.settings import Settings, load_settings

if TYPE_CHECKING:
    from backtrail.audit.entries import AuditLog
    from backtrail.privacy.keys import Keys, ReadingKeys
    from backtrail.privacy.masker import Masker
    from backtrail.processing.pipeline import Pipeline
    from backtrail.processing.remasking import Remasker
    from backtrail.remote.client import ServerClient
    from backtrail.remote.forwarding import Forwarding
    from backtrail.remote.outbox import Outbox
    from backtrail.store.interface import MaskingSink, Store
    from backtrail.store.sqlite.audit import Journal

DEFAULT_PORT = 4318
STALL_SECONDS = 5
CLICKHOUSE_SCHEMES = ("clickhouse://", "clickhouses://", "chdb://")

if TYPE_CHECKING:
    _lazy = cached_property
else:

    class _lazy(cached_property):
        """Caches without Python 3.11's lock, which a fork could leave held. The first thread wins."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


class Workspace:
    """Holds the opened parts. Its imports are late, so that listing runs loads no scanner or cryptography."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or load_settings()

    @_lazy
    def keys(self) -> "Keys":
        """The keys in a writer's token, which are the server's, unless the key folder holds the same."""
        from backtrail.privacy.keys import Keys, holds_keys
        from backtrail.privacy.tokens import parse_token

        settings = self.settings
        if not (settings.url and settings.token and (packed := parse_token(settings.token).keys)):
            if settings.url and not holds_keys(settings.keys):
                warn_once(
                    "neither BACKTRAIL_TOKEN nor the key folder has the server's keys, so new ones are made, "
                    "and the server cannot search by them. Give the agent a complete writer token, "
                    "or set BACKTRAIL_KEYS."
                )
            return Keys.open(settings.keys)
        carried = Keys.of_writer(packed)
        if holds_keys(settings.keys) and not (own := Keys.open(settings.keys)).missing(carried.ids):
            return own
        return carried

    @_lazy
    def reading_keys(self) -> "ReadingKeys":
        from backtrail.privacy.keys import ReadingKeys

        return ReadingKeys(self.settings.keys)

    @_lazy
    def masker(self) -> "Masker":
        from backtrail.privacy.masker import Masker

        return Masker(self.keys.hash_secret, self.settings.privacy)

    @_lazy
    def store(self) -> "Store":
        if self.settings.url:
            raise BacktrailError(
                "This works on a store itself, and BACKTRAIL_URL names a server. "
                "Run it on the server's host, with BACKTRAIL_URL unset."
            )
        from backtrail.privacy.key_folder import missing_keys_notice

        store = open_store(self.settings)
        with suppress(StoreUnavailable):  # its first use says so
            if notice := missing_keys_notice(self.settings.keys, store.key_ids()):
                warn_once(notice)
        return store

    @_lazy
    def link(self) -> "ServerClient":
        from backtrail.remote.client import ServerClient

        return ServerClient(self.settings.url or "", self.settings.token, self._record_key)

    @_lazy
    def sink(self) -> "MaskingSink":
        return self._forwarding if self.settings.store and not self.settings.url else self.remasker

    @_lazy
    def remasker(self) -> "Remasker":
        if self.settings.url:
            from backtrail.processing.outbox_remasking import OutboxRemasker

            return OutboxRemasker(self._outbox, self.keys, lambda: self.masker)
        from backtrail.processing.store_remasking import StoreRemasker

        return StoreRemasker(self.store, self.keys, lambda: self.masker)

    @_lazy
    def journal(self) -> "AuditLog":
        """The log that takes audit entries. It is always on disk here, so no tool waits for a network."""
        return self._waiting_entries if self._writes_elsewhere else self.store.audit

    @_lazy
    def pipeline(self) -> "Pipeline":
        from backtrail.processing.pipeline import Pipeline

        return Pipeline(self.settings, self.keys, self.masker, self.sink, lambda: self.journal)

    def handles(self, value: str, *, records: bool = False) -> list[str]:
        """Return the hashes that a raw value may be indexed under, with current and rotated keys."""
        from backtrail.privacy.handles import Handles

        by_key = list(map(Handles, self.keys.hash_secrets()))
        numbers = [handles.of_record(value) for handles in by_key] if records else []
        return [handle for handles in by_key for handle in handles.of_typed(value)] + numbers

    @property
    def outbox_folder(self) -> Path:
        return self.settings.dir / "outbox"

    @property
    def address_file(self) -> Path:
        """The file with the address of the server that runs on this data folder."""
        return self.settings.dir / "server.url"

    @property
    def public_url(self) -> str:
        """The address with which links start."""
        try:
            base = self.settings.public_url or self.settings.url or self.address_file.read_text()
        except OSError:
            base = f"http://127.0.0.1:{DEFAULT_PORT}"
        return base.rstrip("/")

    def deliver(self, timeout: float, stall: float | None = None) -> bool:
        """Return whether all that was written on this host has reached the store.

        Wait up to `timeout` seconds for that, and up to `stall` seconds without progress.
        """
        entered = "pipeline" not in vars(self) or self.pipeline.auditor.catch_up()
        has_outbox = self.outbox_folder.exists()
        if self.settings.url:
            self._remask()  # before the text crosses the network. If it fails, the server does it
            return (not has_outbox or self._outbox.deliver(timeout, stall)) and entered
        forwarded = not (self.settings.store and has_outbox) or self._forwarding.deliver()
        return forwarded and self._remask() and entered

    def close(self) -> None:
        for name in ("remasker", "_outbox", "_waiting_entries", "link", "store"):
            if name in vars(self):
                getattr(self, name).close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if vars(self).keys() & {"_outbox", "_forwarding"} and failure is None:
                self.deliver(math.inf, STALL_SECONDS)
        finally:
            self.close()

    def _remask(self) -> bool:
        return "remasker" not in vars(self) or self.remasker.catch_up()

    def _record_key(self) -> bytes | None:
        """Return the key to this host's known values, unless its token shows that the server has it."""
        from backtrail.privacy.keys import holds_keys
        from backtrail.privacy.tokens import parse_token
        from backtrail.processing.known_records import RecordCipher

        token = self.settings.token
        if (token and parse_token(token).keys) or not holds_keys(self.settings.keys):
            return None
        return RecordCipher(self.keys).key

    @property
    def _writes_elsewhere(self) -> bool:
        return bool(self.settings.url or self.settings.store)

    @_lazy
    def _waiting_entries(self) -> "Journal":
        from backtrail.store.sqlite.audit import Journal

        return Journal(self.outbox_folder)

    @_lazy
    def _outbox(self) -> "Outbox":
        from backtrail.remote.outbox import Outbox

        return Outbox(self.outbox_folder, self.settings.outbox_mb << 20, self._waiting_entries, self.link)

    @_lazy
    def _forwarding(self) -> "Forwarding":
        from backtrail.remote.forwarding import Forwarding

        return Forwarding(self._waiting_entries, lambda: self.store, lambda: self.remasker)


def open_store(settings: Settings) -> "Store":
    if not settings.store:
        from backtrail.store.sqlite.store import SQLiteStore

        return SQLiteStore(settings.dir, settings.retention)
    if not settings.store.startswith(CLICKHOUSE_SCHEMES):
        raise BacktrailError(
            f"BACKTRAIL_STORE must start with one of {', '.join(CLICKHOUSE_SCHEMES)}. Unset it for SQLite."
        )
    with needing_extra("clickhouse"):
        from backtrail.store.clickhouse.store import ClickHouseStore

        return ClickHouseStore(settings.store, settings.retention)
