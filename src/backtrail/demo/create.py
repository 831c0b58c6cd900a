"""Creates the demo's folder."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from backtrail.errors import BacktrailError

_TEMPLATE = Path(__file__).parent / "project"


def make_project(folder: Path) -> bool:
    """Create the folder, whole or not at all. Returns False if it exists already."""
    if (folder / "agents" / "scripted.py").exists() and (folder / "data").is_dir():
        return False
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BacktrailError(
            f"{folder} exists and is not a complete demo. Remove it, or name another with --dir."
        )
    try:
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
            draft = Path(scratch) / folder.name
            shutil.copytree(_TEMPLATE, draft, ignore=shutil.ignore_patterns("__pycache__"))
            (draft / "__init__.py").unlink()
            subprocess.run([sys.executable, "-B", "-m", "backtrail.demo.history"], cwd=draft, check=True)
            draft.rename(folder)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BacktrailError(
            f"Cannot make the demo in {folder}: {error} Name another place with --dir."
        ) from error
    return True


def leave_users_settings() -> None:
    """Unset the `BACKTRAIL_` variables, which would point the demo at the user's own store."""
    for name in [name for name in os.environ if name.startswith("BACKTRAIL_")]:
        del os.environ[name]
