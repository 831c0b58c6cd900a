import importlib.util
import sys
import textwrap

import pytest

import backtrail
from backtrail.replay.recording import Experiment
from backtrail.replay.replaying import replay
from tests.model_server import model_server  # noqa: F401


class Agent:
    """`agent.py` in the working folder. Its function `main` is recorded here, and replayed in a worker."""

    def __init__(self, folder, workspace):
        self.file = folder / "agent.py"
        self._workspace = workspace

    def write(self, source):
        self.file.write_text("import backtrail\n" + textwrap.dedent(source))
        spec = importlib.util.spec_from_file_location("agent", self.file)
        sys.modules["agent"] = module = importlib.util.module_from_spec(spec)
        exec(compile(self.file.read_text(), self.file, "exec"), vars(module))
        return module

    def edit(self, old, new):
        source = self.file.read_text()
        assert old in source
        self.file.write_text(source.replace(old, new))

    def replay(self, times=1, start=None, run="last", **experiment):
        assert backtrail.flush(30)
        for compiled in self.file.parent.glob("__pycache__/agent.*"):  # an edit within a second goes unseen
            compiled.unlink()
        return replay(
            self._workspace, run, Experiment(**experiment), app="agent:main", start=start, times=times
        )


@pytest.fixture
def agent(tmp_path, workspace):
    yield Agent(tmp_path, workspace)
    sys.modules.pop("agent", None)


def differences(found):
    return [difference for step in found.steps for difference in step.differences]
