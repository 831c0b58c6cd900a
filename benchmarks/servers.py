"""The same load and the same questions for Backtrail's server and MLflow's."""

import http.client
import json
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

from backtrail.api.tokens import create_token
from backtrail.settings import load_settings
from backtrail.store.query import RunQuery
from backtrail.workspace import Workspace
from benchmarks.standard import SPANS_PER_RUN
from drills.load import PROTOBUF, standard_request

RUNS_A_REQUEST = 50
CONNECTIONS = 2


class Served:
    """A server in a folder of its own, on a free loopback port."""

    def __init__(self, python, folder):
        self.python, self.folder = python, Path(folder)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    @contextmanager
    def running(self):
        command, variables = self.command()
        started = time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = psutil.Popen(command, cwd=self.folder, env=os.environ | variables, **quiet)
        try:
            while not self._is_up():
                if self.process.poll() is not None:
                    sys.exit(f"{command} ended at once")
                time.sleep(0.01)
            self.start_ms = (time.perf_counter() - started) * 1e3
            yield self
        finally:
            family = self.family()
            self.process.terminate()
            for left in psutil.wait_procs(family, 10)[1]:
                left.kill()

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600))

    def ask(self, connection, path, body=None, headers=None):
        connection.request("POST" if body else "GET", path, body, self.headers | (headers or {}))
        reply = connection.getresponse()
        content = reply.read()
        if reply.status != 200:
            raise RuntimeError(f"{path} answered {reply.status}: {content[:300]}")
        return content

    def _is_up(self):
        with suppress(OSError, RuntimeError), self.connect() as connection:
            self.ask(connection, self.health)
            return True
        return False


class Backtrail(Served):
    health = "/healthz"

    def command(self):
        with Workspace(load_settings({"dir": self.folder})) as workspace:
            token = create_token(workspace, f"benchmark-{time.time_ns()}", "admin").token
        self.headers = {"Authorization": f"Bearer {token.partition('.')[0]}"}
        command = [self.python, "-m", "backtrail", "serve", "--port", str(self.port)]
        return command, {"BACKTRAIL_DIR": str(self.folder)}

    def list_runs(self, connection):
        return self.ask(connection, "/api/runs?limit=50")

    def fetch(self, connection, run):
        return self.ask(connection, f"/api/runs/{run}")

    def spans(self):
        return spans_stored(self.folder)

    def own_figures(self, runs):
        with Workspace(load_settings({"dir": self.folder})) as workspace:
            while workspace.store.tidy():  # the search index counts too
                pass
            traces_kb = workspace.store.usage().trace_bytes / runs / 1e3
        command, environment = (
            [self.python, "-m", "backtrail", "show", "last"],
            {"BACKTRAIL_DIR": str(self.folder)},
        )
        show_ms = median_ms(lambda: subprocess.check_output(command, env=os.environ | environment), 9)
        return {"traces_kb": traces_kb, "show_ms": show_ms}


class MLflow(Served):
    health = "/health"

    def command(self):
        self.headers = {"x-mlflow-experiment-id": "0"}
        place = [
            "--host",
            "127.0.0.1",
            "--port",
            str(self.port),
            "--backend-store-uri",
            "sqlite:///mlflow.db",
        ]
        variables = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }
        variables["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"  # which would add a dozen idle processes
        variables["PATH"] = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        return [self.python, "-m", "mlflow", "server", "--workers", "1", *place], variables

    def list_runs(self, connection):
        where = {"type": "MLFLOW_EXPERIMENT", "mlflow_experiment": {"experiment_id": "0"}}
        body = json.dumps({"locations": [where], "max_results": 50})
        return self.ask(
            connection, "/api/3.0/mlflow/traces/search", body, {"Content-Type": "application/json"}
        )

    def fetch(self, connection, run):
        return self.ask(connection, f"/api/3.0/mlflow/traces/get?trace_id=tr-{run}")

    def spans(self):
        with closing(sqlite3.connect(self.folder / "mlflow.db")) as database:
            return database.execute("SELECT count(*) FROM spans").fetchone()[0]

    def own_figures(self, runs):
        return {}


def spans_stored(folder):
    with Workspace(load_settings({"dir": folder})) as workspace:
        store = workspace.store
        return sum(len(store.spans(run.summary.id)) for run in store.runs(RunQuery(limit=0)))


def median_ms(work, times):
    def once():
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) * 1e3

    return median(once() for _ in range(times))


def measure(kind, python, runs):
    warm_up, *requests = [standard_request(RUNS_A_REQUEST) for _ in range(runs // RUNS_A_REQUEST + 1)]
    ids = [run for _, some in (warm_up, *requests) for run in some]
    with tempfile.TemporaryDirectory() as folder:
        server = kind(python, folder)
        with server.running():  # the first start makes the store, and is not timed
            pass
        with server.running():
            _post(server, [warm_up])
            started = time.perf_counter()
            with ThreadPoolExecutor(CONNECTIONS) as pool:
                peaks = pool.map(
                    _post, [server] * CONNECTIONS, (requests[n::CONNECTIONS] for n in range(CONNECTIONS))
                )
                figures = {"memory_mb": max(peaks), "start_ms": server.start_ms}
            figures["spans_per_s"] = (
                len(requests) * RUNS_A_REQUEST * SPANS_PER_RUN / (time.perf_counter() - started)
            )
            figures |= _reads(server, ids)
        if (stored := server.spans()) != len(ids) * SPANS_PER_RUN:
            sys.exit(f"{kind.__name__} stored {stored} of {len(ids) * SPANS_PER_RUN} spans")
        figures |= server.own_figures(len(ids))
        size = sum(file.stat().st_size for file in server.folder.rglob("*") if file.is_file())
        return figures | {"disk_kb": size / len(ids) / 1e3}


def measure_reads(folder):
    """Of a Backtrail store that is filled already."""
    with Workspace(load_settings({"dir": folder})) as workspace:
        ids = [run.summary.id for run in workspace.store.runs(RunQuery(limit=2000))]
    with Backtrail(sys.executable, folder).running() as server:
        figures = _reads(server, ids)
    return figures | server.own_figures(len(ids))


def _post(server, requests):
    """Gives the most memory, in MB, that the server's processes had after any request."""
    peak = 0
    with server.connect() as connection:
        for body, _ in requests:
            server.ask(connection, "/v1/traces", body, PROTOBUF)
            peak = max(peak, sum(process.memory_info().rss for process in server.family()))
    return peak / 1e6


def _reads(server, ids):
    some = iter(ids[:: len(ids) // 50])
    with server.connect() as connection:
        return {
            "list_ms": median_ms(lambda: server.list_runs(connection), 50),
            "fetch_ms": median_ms(lambda: server.fetch(connection, next(some)), 50),
        }
