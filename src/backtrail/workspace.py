"""The parts that one set of settings stands for, each opened when first needed."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from backtrail.settings import Settings, load_settings

if TYPE_CHECKING:
    from backtrail.pipeline.pipeline import Pipeline
    from backtrail.privacy.keys import Keys
    from backtrail.privacy.masker import Masker
    from backtrail.store.audit import AuditLog
    from backtrail.store.interface import Sink, Store
    from backtrail.store.link import Link

DEFAULT_PORT = 4318


class Workspace:
    """Imports are late because start-up counts: listing runs needs no scanner and no cryptography."""

    def __init__(self, settings: Settings | None = None) -> None:
        self.settings = settings or load_settings()

    @cached_property
    def keys(self) -> "Keys":
        from backtrail.privacy.keys import Keys

        return Keys.open(self.settings.keys)

    @cached_property
    def masker(self) -> "Masker":
        from backtrail.privacy.masker import Masker

        return Masker(self.keys.hash_secret, self.settings.privacy)

    @cached_property
    def store(self) -> "Store":
        from backtrail.store.sqlite.store import SQLiteStore

        return SQLiteStore(self.settings.dir, self.settings.retention)

    @cached_property
    def sink(self) -> "Sink":
        return self.store

    @cached_property
    def journal(self) -> "AuditLog":
        """Where this process appends audit entries."""
        return self.store.audit

    @cached_property
    def pipeline(self) -> "Pipeline":
        from backtrail.pipeline.pipeline import Pipeline

        return Pipeline(self.settings, self.keys, self.masker, self.sink, lambda: self.journal)

    @cached_property
    def link(self) -> "Link":
        from backtrail.store.link import Link

        return Link(self.settings.url or "", self.settings.token)

    @property
    def address_file(self) -> Path:
        """Holds the address of the server that runs on this data folder."""
        return self.settings.dir / "server.url"

    @property
    def public_url(self) -> str:
        """The base of links."""
        try:
            return (self.settings.public_url or self.settings.url or self.address_file.read_text()).rstrip(
                "/"
            )
        except OSError:
            return f"http://127.0.0.1:{DEFAULT_PORT}"

    def deliver(self, timeout: float, stall: float | None = None) -> bool:
        """Whether all that was written here has reached the store, waiting that long for it."""
        return True

    def close(self) -> None:
        if "store" in vars(self):
            self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
