import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from backtrail.bisect.bisecting import bisect
from backtrail.bisect.grading import read_expectations
from backtrail.replay.recording import Experiment
from backtrail.workspace import Workspace


class Checkout:
    """A real git repository in the working folder."""

    def __init__(self):
        self.git("init", "-q")
        self.write(".gitignore", "data/\n__pycache__/\n*.json\n")

    def git(self, *arguments):
        who = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.run(
            ["git", *who, *arguments], check=True, capture_output=True, text=True
        ).stdout.strip()

    def write(self, name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))

    def edit(self, name, old, new):
        assert old in Path(name).read_text()
        Path(name).write_text(Path(name).read_text().replace(old, new))

    def commit(self):
        self.git("add", "-A")
        self.git("commit", "-qm", "Change", "--allow-empty")
        return self.git("rev-parse", "HEAD")

    def record(self, *arguments, **variables):
        subprocess.run([sys.executable, *arguments], check=True, env=os.environ | variables, timeout=120)

    def files(self):
        """Return the content and time of every file but the store's, git's own included."""
        found = (file for file in Path().rglob("*") if file.is_file() and file.parts[0] != "data")
        return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in found}

    def bisect(self, *texts, checks=(), live_reads=False, **options):
        before, expected = self.files(), read_expectations(texts, checks, None)
        with Workspace() as workspace:
            found = bisect(workspace, "last", expected, Experiment(live_reads=live_reads), **options)
        assert self.files() == before
        return found


@pytest.fixture
def checkout(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("BACKTRAIL_WORKER", "thread")
    return Checkout()


def outcomes(found):
    return [(each.change, each.passed) for each in found.experiments]
