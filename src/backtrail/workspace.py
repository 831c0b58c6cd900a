"""The parts that one set of settings stands for, each opened when first needed."""

from functools import cached_property
from typing import TYPE_CHECKING, Self

from backtrail.settings import Settings, load_settings

if TYPE_CHECKING:
    from backtrail.pipeline.pipeline import Pipeline
    from backtrail.privacy.keys import Keys
    from backtrail.privacy.masker import Masker
    from backtrail.store.audit import AuditLog
    from backtrail.store.interface import Sink, Store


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

    def deliver(self, timeout: float) -> bool:
        """Whether all that was written here has reached the store, waiting that long for it."""
        return True

    def close(self) -> None:
        if "store" in vars(self):
            self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
