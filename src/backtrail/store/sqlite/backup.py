"""Backs up a data folder's stores while writers keep running."""

import shutil
import tempfile
from pathlib import Path

from backtrail.errors import BacktrailError
from backtrail.store.sqlite.store import SQLiteStore


def back_up(store: SQLiteStore, target: Path) -> list[Path]:
    """Copy each file as of one moment. A copy gets its final name only once it is complete.

    The audit log goes second, so that it has an entry for each write call in the copied traces.
    """
    databases = [each for each in (store.database, store.audit.database) if each.path.exists()]
    if not databases:
        raise BacktrailError(f"{store.database.path.parent} holds no store to copy. Check BACKTRAIL_DIR.")
    try:
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(target.iterdir()):
            raise BacktrailError(f"{target} is not empty. Name a new folder, so that nothing is overwritten.")
        drafts = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=target))
        try:
            for database in databases:
                (drafts / database.path.name).touch(0o600)
                database.backup(drafts / database.path.name)
            return [draft.rename(target / draft.name) for draft in sorted(drafts.iterdir())]
        finally:
            shutil.rmtree(drafts)
    except OSError as error:
        raise BacktrailError(f"Cannot write to {target}: {error.strerror}. Name another folder.") from error
