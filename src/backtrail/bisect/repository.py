"""Reads old commits from the local git repository into temporary folders. It writes nothing in the checkout.

A recorded version is never passed to git. It only picks among the commits that git itself lists.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from backtrail.errors import BacktrailError
from backtrail.replay.old_code import OldCode

_COMMIT = re.compile(r"(?:.*-g)?([0-9a-f]{7,64})")  # also as `git describe` ends
_OFF = ("core.fsmonitor", "core.splitIndex", "core.sparseCheckout", "submodule.recurse")
_OPTIONS = (
    "-c",
    f"core.hooksPath={os.devnull}",
    *(part for name in _OFF for part in ("-c", f"{name}=false")),
)
_READ_ONLY_AND_OFFLINE = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_LFS_SKIP_SMUDGE": "1"}


class Repository:
    """The repository around a folder. Its methods raise `BacktrailError` where there is none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @property
    def head(self) -> str:
        return self._history[0]

    @cached_property
    def is_edited(self) -> bool:
        """Whether a tracked file differs from `HEAD`."""
        return bool(_git(self._root, "status", "--porcelain", "--untracked-files=no"))

    def commit(self, version: str | None) -> str:
        """Return the commit that a recorded version names: by its id, or by a tag such as `v1.4.2`."""
        if not version:
            raise BacktrailError("the run recorded no version of its code")
        tagged = self._tags.get(version) or self._tags.get(f"v{version}")
        named = _COMMIT.fullmatch(tagged or version)
        found = [commit for commit in self._history if commit.startswith(named[1])] if named else []
        if len(found) != 1:
            raise BacktrailError("that version is not a commit or tag among the ancestors of HEAD")
        return found[0]

    @contextmanager
    def checked_out(self, commit: str) -> Iterator[OldCode]:
        """Yield the files of a commit, with links to the checkout's untracked files, such as `.env`."""
        with tempfile.TemporaryDirectory(prefix="backtrail-bisect-") as folder:
            tree, index = Path(folder).resolve() / "tree", str(Path(folder, "index"))
            tree.mkdir()
            _git(self._root, "read-tree", commit, GIT_INDEX_FILE=index)
            _git(self._root, "checkout-index", "--all", f"--prefix={tree}/", GIT_INDEX_FILE=index)
            for name in filter(
                None, _git(self._root, "ls-files", "--others", "--directory", "-z").split("\0")
            ):
                link = tree / name
                is_inside = link.parent.is_dir() and link.parent.resolve().is_relative_to(tree)
                if is_inside and link.name != "__pycache__" and not os.path.lexists(link):
                    link.symlink_to(self._root / name)
            yield OldCode(str(self._root), str(tree))

    @cached_property
    def _root(self) -> Path:
        return Path(_git(self._folder, "rev-parse", "--show-toplevel").removesuffix("\n")).resolve()

    @cached_property
    def _history(self) -> list[str]:
        return _git(self._root, "rev-list", "HEAD", "--").split()

    @cached_property
    def _tags(self) -> dict[str, str]:
        """Return each tag's commit. An annotated tag has its own id first."""
        listed = _git(self._root, "tag", "--list", "--format=%(refname:strip=2) %(objectname) %(*objectname)")
        return {words[0]: words[-1] for words in map(str.split, listed.splitlines())}


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    environment = os.environ | _READ_ONLY_AND_OFFLINE | variables
    try:
        done = subprocess.run(
            ["git", *_OPTIONS, *arguments], cwd=folder, env=environment, capture_output=True, check=False
        )
    except OSError as error:
        raise BacktrailError(f"git cannot be run: {error.strerror}") from error
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise BacktrailError(f"git says: {said.removeprefix('fatal: ')}")
    return os.fsdecode(done.stdout)
