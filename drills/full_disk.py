"""Fills the disk under a server and an agent, then frees it. Both must go on, and lose nothing acknowledged.

python -m drills.full_disk [FOLDER]

FOLDER is an empty file system of about 64 MB, such as a tmpfs. Without it, a limit on the size of the
processes' files stands in for the disk.
"""

import os
import resource
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from backtrail.store.query import RunQuery
from drills.load import Load, incomplete
from tests.serving import Server

AGENT = """
import sys, backtrail
look = backtrail.tool(lambda text: text, name="look")
for line in sys.stdin:
    for number in range(100):
        look(f"{line} {number}")
    print(backtrail.flush(float(line)), flush=True)
"""


def fill_file_system(folder, processes, full):
    ballast = folder / "ballast"
    if not full:
        ballast.unlink()
        return
    with suppress(OSError), ballast.open("wb", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def limit_file_sizes(folder, processes, full):
    for process in processes:
        limit = 4096 if full else resource.RLIM_INFINITY
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


def drill(folder, set_full=limit_file_sizes, worker="process"):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"BACKTRAIL_DIR": str(folder / "agent"), "BACKTRAIL_WORKER": worker}
    agent = subprocess.Popen([sys.executable, "-c", AGENT], env=environment, **pipes)

    def records_and_flushes(seconds):
        print(seconds, file=agent.stdin, flush=True)
        return agent.stdout.readline() == "True\n"

    with agent, Server(folder / "server") as server, server.client("reader") as reader:
        assert records_and_flushes(30)
        writers = (agent, *psutil.Process(agent.pid).children(), server.process)
        with Load(server, connections=1, runs_a_request=5) as load:
            load.wait_for(lambda: load.acknowledged)
            set_full(folder, writers, True)
            load.wait_for(lambda: any(status == 503 for status, _ in load.answers))
            assert not records_and_flushes(1)
            assert reader.get("/api/runs").json()
            set_full(folder, writers, False)
            before = len(load.acknowledged)
            load.wait_for(lambda: len(load.acknowledged) > before)
        assert records_and_flushes(30)
        assert {status for status, _ in load.answers} == {200, 503}
        assert not incomplete(server, load.acknowledged)
        assert len(agent.communicate()[1].splitlines()) == 1
    with Server(folder / "agent").workspace() as workspace:
        assert len(workspace.store.runs(RunQuery(limit=0))) == 300
    return "a full disk: the server answered 503 and the agent warned once; once freed, nothing was missing"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        print(drill(Path(scratch), fill_file_system if sys.argv[1:] else limit_file_sizes))
