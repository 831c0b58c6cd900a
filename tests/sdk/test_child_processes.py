"""Calls in another process belong to the run that asked for them."""

import contextvars
import subprocess
import sys
import threading
from multiprocessing.pool import ThreadPool

import pytest

import backtrail
from backtrail.api.runs import runs
from backtrail.settings import load_settings
from backtrail.workspace import Workspace
from tests.disk import readable_bytes
from tests.waiting import until, workers_of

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


POOLED_AGENT = """
import multiprocessing, sys
import backtrail

@backtrail.tool(effect="read")
def work(text):
    return "done"

def mark(text):
    backtrail.sensitive(text)

def mark_after_a_call(text):
    work(text)
    backtrail.sensitive(text)

if __name__ == "__main__":
    with backtrail.run("agent") as run:
        run.input = "bluebird and redwing"
        with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:  # which terminates its processes
            pool.map(work, range(5))
            pool.map(mark_after_a_call, ["redwing"])
            pool.map(mark, ["bluebird"])
"""


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_terminated_pool_keeps_its_calls_and_sensitive_values(tmp_path, workspace, data_dir, method):
    (agent := tmp_path / "agent.py").write_text(POOLED_AGENT)
    done = subprocess.run([sys.executable, agent, method], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    until(lambda: not workers_of(data_dir))
    assert [run.summary.tool_calls for run in runs(workspace)] == [6]
    content = readable_bytes(data_dir)
    assert b"bluebird" not in content and b"redwing" not in content


def test_a_task_that_outlives_its_run_can_mark_a_value(workspace, data_dir):
    with backtrail.run("agent") as run:
        run.input = "bluebird"
        context = contextvars.copy_context()
    context.run(backtrail.sensitive, "bluebird")
    assert backtrail.flush()
    assert b"bluebird" not in readable_bytes(data_dir)


@pytest.mark.parametrize("way", ["thread", "thread of a thread", "pool", "earlier pool", "callback"])
def test_a_thread_that_does_not_join_its_run_is_masked_by_it(workspace, data_dir, way):
    say = backtrail.tool("say")(lambda text: text)

    def on_thread(function, *args):
        (thread := threading.Thread(target=function, args=args)).start()
        thread.join()

    with ThreadPool(1) as earlier_pool, backtrail.run("agent"):
        backtrail.sensitive("bluebird")
        if way == "thread":
            on_thread(say, "a bluebird")
        elif way == "thread of a thread":
            on_thread(on_thread, say, "a bluebird")
        elif way == "callback":
            earlier_pool.apply_async(str, ["a bluebird"], callback=say).get()
        else:
            with ThreadPool(1) if way == "pool" else earlier_pool as pool:
                pool.map(say, ["a bluebird"])
    assert backtrail.flush()
    assert [run.summary.parent for run in runs(workspace)] == [None, None]
    assert b"bluebird" not in readable_bytes(data_dir)
