"""Fixtures for all tests. Each test gets a data folder of its own and none of the user's settings."""

import gc
import json
import os
import shutil
import subprocess
import sys
import textwrap
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import settings

import backtrail
from backtrail.sdk import guard, runtime
from backtrail.trace.times import now
from backtrail.worker import launch
from backtrail.workspace import Workspace
from tests.postgres import _postgres_server, postgres  # noqa: F401
from tests.serving import server, shared_server  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


def pytest_collection():
    """Pause garbage collection while the tests import frameworks, whose objects all stay."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def missing(what):
    """CI has everything, so there a skip would hide a test."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def shared():
    """The folder of public test data."""
    data = ROOT.parent / "shared" / "data"
    if not data.is_dir():
        missing("the public test data in ../shared/data")
    return data


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    """Also fails the test with any error that the SDK swallowed."""
    for name in [name for name in os.environ if name.startswith(("BACKTRAIL_", "OPENAI_AGENTS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("BACKTRAIL_DIR", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)
    # Processes that a test starts get the default. This one would spend most of its time starting workers.
    real_reason = launch.reason_for_thread
    monkeypatch.setattr(
        launch, "reason_for_thread", lambda given: real_reason(given) if given.worker else "tests"
    )
    swallowed = []
    monkeypatch.setattr(guard, "on_error", swallowed.append)
    runtime.reset()
    yield tmp_path / "data"
    runtime.reset()
    if swallowed:
        raise swallowed[0]


@pytest.fixture
def workspace():
    with Workspace() as opened:
        yield opened


@pytest.fixture
def recorded(workspace):
    """Flushes the SDK and gives a run as `show` sees it."""
    from backtrail.api.runs import show

    def read(run="last"):
        assert backtrail.flush(30)
        return show(workspace, run)

    return read


@pytest.fixture
def prune(workspace):
    """Prunes as of that much later."""
    from backtrail.api import retention

    def later(**span):
        assert backtrail.flush(30)
        return retention.prune(workspace, (now() + timedelta(**span)).isoformat())

    return later


@pytest.fixture
def stored_bytes(data_dir):
    """Every byte in the data folder, followed by the store's compressed records, unpacked."""
    from tests.disk import readable_bytes

    return lambda folder=data_dir: readable_bytes(folder)


def _finish(command, status, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def cli():
    """Runs the real command. With `--json` among the arguments, gives the parsed document."""

    def run(*arguments, status=0, parse=True, **options):
        done = _finish([sys.executable, "-m", "backtrail", *map(str, arguments)], status, **options)
        return json.loads(done.stdout) if parse and "--json" in arguments and done.stdout else done

    return run


@pytest.fixture
def script(tmp_path):
    """Runs Python source in a process of its own."""

    def run(source, *arguments, status=0, **options):
        file = tmp_path / "agent_script.py"
        file.write_text(textwrap.dedent(source))
        return _finish([sys.executable, file, *map(str, arguments)], status, **options)

    return run


@pytest.fixture(scope="session")
def _demo_made_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    _finish([sys.executable, "-m", "backtrail", "demo", "--no-serve"], 0, cwd=folder)
    return folder / "backtrail-demo"


@pytest.fixture
def demo(_demo_made_once, tmp_path, monkeypatch):
    """A copy of the demo project as the working folder. Name it before `workspace`."""
    folder = shutil.copytree(_demo_made_once, tmp_path / "backtrail-demo")
    monkeypatch.chdir(folder)
    monkeypatch.delenv("BACKTRAIL_DIR")
    return folder
