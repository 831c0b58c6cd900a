"""Keeps the runs of a project's unit tests out of its real store."""

import os
import shutil
import sys
import threading
from hashlib import blake2s
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from backtrail.errors import BacktrailError
from backtrail.settings import load_recording_settings

REAL_STORE = "BACKTRAIL_REAL_STORE"
"""Set by the pytest plugin to the `store_id` with which the session began. Child processes inherit it."""

_folders: dict[int, Path] = {}  # by the process that made each, and removes it


def away_from_real_store(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the overrides, with a temporary store added if a test would record into the real one."""
    real = os.environ.get(REAL_STORE)
    if not (real or _in_unittest()) or {"dir", "store", "url"} & overrides.keys():
        return dict(overrides)
    settings, _ = load_recording_settings(overrides, warn=False)
    if settings.record_tests or settings.disabled or (real and real != store_id()):
        return dict(overrides)
    folder = _folder()
    return overrides | {"dir": folder, "keys": folder / "keys", "store": "", "url": "", "token": ""}


def store_id() -> str:
    """Return a hash of where the variables and backtrail.toml say that runs go."""
    try:
        settings, _ = load_recording_settings({}, warn=False)
    except (BacktrailError, OSError):
        return ""
    place = settings.url or settings.store or str(settings.dir)
    return blake2s(place.encode(errors="replace"), digest_size=8).hexdigest()


def _in_unittest() -> bool:
    """Tell whether `unittest` or Django's runner is at work on the main thread. Under pytest it is not."""
    if "unittest" not in sys.modules or "_pytest" in sys.modules:
        return False
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_globals.get("__name__") not in (
        "unittest.case",
        "unittest.loader",
        "unittest.suite",
    ):
        frame = frame.f_back
    return frame is not None


def _folder() -> Path:
    return _folders.get(os.getpid()) or _folders.setdefault(
        os.getpid(), Path(mkdtemp(prefix="backtrail-tests-"))
    )


def remove_temporary_store() -> None:
    if folder := _folders.pop(os.getpid(), None):
        shutil.rmtree(folder, ignore_errors=True)
