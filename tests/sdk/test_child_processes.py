"""Calls in another process belong to the run that asked for them."""

import subprocess
import sys

import pytest

from backtrail.api.runs import runs
from backtrail.settings import load_settings
from backtrail.workspace import Workspace
from tests.disk import readable_bytes

AGENT = """
import sys
import backtrail

@backtrail.tool(effect="read")
def work(text):
    return "done"

@backtrail.tool(effect="read")
def customer():
    return {"password": "tulipgarden"}

def helper(text):
    with backtrail.run("helper"):
        work(text)

if __name__ == "__main__":
    backtrail.configure(dir=sys.argv[2])
    with backtrail.run("first"):
        from concurrent.futures import ProcessPoolExecutor
        import multiprocessing

        context = multiprocessing.get_context(sys.argv[1])
        backtrail.sensitive("bluebird")
        child = context.Process(target=helper, args=["bluebird and tulipgarden"])
        child.start()
        child.join()
        pool, executor = context.Pool(1), ProcessPoolExecutor(1, context)
        assert pool.map(work, ["bluebird"]) == [executor.submit(work, text="tulipgarden").result()]
        customer()
    with backtrail.run("second"):
        assert list(pool.imap(func=work, iterable=["a"])) == list(executor.map(work, ["b"]))
    pool.apply(work, ["outside"])
    pool.close()
    pool.join()
    executor.shutdown()
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_a_childs_calls_join_their_run_and_are_masked_by_it(tmp_path, method):
    (agent := tmp_path / "agent.py").write_text(AGENT)
    folder = tmp_path / "configured"
    done = subprocess.run([sys.executable, agent, method, folder], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    with Workspace(load_settings({"dir": folder})) as workspace:
        found = {run.summary.agent: run.summary for run in runs(workspace, limit=0)}
    calls = {agent: summary.tool_calls for agent, summary in found.items()}
    if method == "fork":
        assert calls == {"first": 4, "second": 2, "work": 1}
    else:
        assert calls == {"first": 3, "helper": 1, "second": 2, "work": 1}
        assert found["helper"].parent == found["first"].id
    content = readable_bytes(folder)
    assert b"bluebird" not in content and b"tulipgarden" not in content
