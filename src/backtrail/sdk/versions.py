"""Derives default versions: a hash of a function's source, and the project's git commit."""

import linecache
from functools import lru_cache
from hashlib import blake2s
from pathlib import Path
from types import CodeType


@lru_cache(4096)
def source_version(code: CodeType) -> str:
    last = max((end for _, end, _, _ in code.co_positions() if end), default=code.co_firstlineno)
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 : last]
    constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
    source = "".join(lines) or repr((code.co_code, code.co_names, constants))
    return blake2s(source.encode(errors="replace"), digest_size=4).hexdigest()[:7]


def git_commit(project: Path) -> str | None:
    """Return the commit that is checked out. It is read from git's files, since git may be absent."""
    try:
        git = next(found for folder in (project, *project.parents) if (found := folder / ".git").exists())
        if git.is_file():  # a linked work tree or a submodule
            git = git.parent / git.read_text().removeprefix("gitdir:").strip()
        head = (git / "HEAD").read_text().strip()
        if not head.startswith("ref: "):
            return head
        branch = head.removeprefix("ref: ")
        if (git / "commondir").exists():
            git /= (git / "commondir").read_text().strip()
        if (git / branch).exists():
            return (git / branch).read_text().strip()
        packed = (git / "packed-refs").read_text().splitlines()
        return next(line.split()[0] for line in packed if line.endswith(f" {branch}"))
    except (OSError, ValueError, StopIteration):
        return None
