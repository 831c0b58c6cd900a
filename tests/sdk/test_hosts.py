"""The SDK inside other people's servers, monkey patches and hosts."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import httpx
import pytest

from backtrail.api.audit import audit_list
from backtrail.api.runs import runs
from tests.serving import Server
from tests.waiting import until, workers_of

both_modes = pytest.mark.parametrize("mode", ["process", "thread"])

AGENT = """
import os, sys, time
import backtrail

@backtrail.tool(effect="write")
def save(): return "saved"

@backtrail.run("agent")
def agent(): return save()
"""
APP = f"""{AGENT}
def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [agent().encode()]

async def asgi(scope, receive, send):
    await send({{"type": "http.response.start", "status": 200}})
    await send({{"type": "http.response.body", "body": agent().encode()}})

if "--preload" in sys.argv:
    with backtrail.run("warm-up"): pass
"""
TASKS = f"""{AGENT}
from celery import Celery

app = Celery(broker="filesystem://")
app.conf.broker_transport_options = dict(data_folder_in="queue", data_folder_out="queue")
app.conf.worker_prefetch_multiplier = 20
task = app.task(name="agent")(agent)
"""


def stored(workspace):
    return [run.summary.stop for run in runs(workspace, agent="agent", limit=0)]


@pytest.mark.parametrize(
    "use",
    ["import backtrail", "import backtrail.pytest_plugin", "os.environ['BACKTRAIL_DISABLED'] = '1'; run()"],
)
def test_importing_or_disabling_patches_nothing(script, use):
    script(f"""
        import os, signal, threading, psutil
        from concurrent.futures import ThreadPoolExecutor

        def run():
            import backtrail
            backtrail.run("a")(backtrail.tool(effect="write")(lambda: None))()

        def state():
            me, patched = psutil.Process(), (os._exit, os.wait, os.waitpid, ThreadPoolExecutor.submit)
            return signal.getsignal(signal.SIGTERM), patched, me.num_threads(), me.children()

        before = state()
        {use}
        assert state() == before
    """)


@both_modes
@pytest.mark.parametrize("before", ["", "import backtrail\nwith backtrail.run('warm-up'): pass"])
def test_gevent_serves_other_greenlets_while_a_write_tool_waits(script, workspace, monkeypatch, mode, before):
    monkeypatch.setenv("BACKTRAIL_WORKER", mode)
    done = script(f"""{before}
from gevent import monkey; monkey.patch_all()
import gevent
{AGENT}
order = []
first = gevent.spawn(lambda: order.append(agent()))
gevent.joinall([first, gevent.spawn(order.append, "other")])
print(*order, backtrail.flush())
""")
    assert (done.stdout, done.stderr, stored(workspace)) == ("other saved True\n", "", ["answered"])


@both_modes
def test_runs_are_stored_while_gevent_is_half_imported(script, workspace, monkeypatch, mode):
    monkeypatch.setenv("BACKTRAIL_WORKER", mode)
    done = script(f"""{AGENT}
def slow_import(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("gevent/monkey/__init__.py"):
        with backtrail.run("agent"): pass
        for _ in range(2000):  # `flush` would ask this same import whether gevent has patched
            if not backtrail.sdk.runtime.exporter.queue.frames: return print("stored")
            time.sleep(0.01)

agent()
sys.addaudithook(slow_import)
import gevent.monkey
""")
    assert (done.stdout, done.stderr, stored(workspace)) == ("stored\n", "", ["answered"] * 2)


def test_the_worker_thread_starts_importing_only_when_the_agents_thread_is_done(script, monkeypatch):
    """Two threads that import one package from opposite ends make Python raise in one of them."""
    monkeypatch.setenv("BACKTRAIL_WORKER", "thread")
    done = script(f"""{AGENT}
from _thread import get_ident
from itertools import groupby
from time import sleep
importers, main = [], get_ident()

def slow_import(event, arguments):
    if event == "import":
        importers.append("agent" if get_ident() == main else "worker")
        sleep(0.3 if arguments[0] == "wrapt" else 0)

sys.addaudithook(slow_import)
agent(), backtrail.flush()
print(*(importer for importer, _ in groupby(importers)))
""")
    assert done.stdout == "agent worker\n"


def test_gevent_patches_while_the_worker_thread_is_importing(script, workspace, monkeypatch):
    monkeypatch.setenv("BACKTRAIL_WORKER", "thread")
    done = script(f"""{AGENT}
from gevent import monkey
from time import sleep
importing = []

def slow_import(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("sqlite/eraser.py"):
        importing.append(True)
        sleep(1)

sys.addaudithook(slow_import)
agent()
while not importing: sleep(0.01)
monkey.patch_all()
print(agent(), backtrail.flush())
""")
    assert (done.stdout, done.stderr, stored(workspace)) == ("saved True\n", "", ["answered"] * 2)


@both_modes
@pytest.mark.parametrize("has_server", [False, True], ids=["local", "server"])
def test_many_greenlets_call_write_tools_at_once(script, tmp_path, data_dir, monkeypatch, mode, has_server):
    monkeypatch.setenv("BACKTRAIL_WORKER", mode)
    server = Server(tmp_path / "served" if has_server else data_dir)
    with server if has_server else nullcontext():
        if has_server:
            monkeypatch.setenv("BACKTRAIL_URL", server.url)
            monkeypatch.setenv("BACKTRAIL_TOKEN", server.token("writer"))
        done = script(f"""
from gevent import monkey; monkey.patch_all()
import gevent
{AGENT}
def request(number):
    with backtrail.run("agent", session=f"chat-{{number % 3}}") as run:
        run.input = "I am Anna Kowalska. " * 2000
        gevent.sleep(number / 100)
        return save()

print(*{{each.get() for each in [gevent.spawn(request, number) for number in range(40)]}}, backtrail.flush())
""")
        assert (done.stdout, done.stderr) == ("saved True\n", "")
        with server.workspace() as workspace:
            assert (len(stored(workspace)), len(audit_list(workspace, limit=100))) == (40, 40)


@both_modes
@pytest.mark.parametrize(
    "travel", ["freezegun.freeze_time('2026-09-21')", "time_machine.travel('2026-09-21', tick=False)"]
)
def test_write_tools_work_under_a_frozen_clock(script, workspace, monkeypatch, mode, travel):
    monkeypatch.setenv("BACKTRAIL_WORKER", mode)
    done = script(f"""{AGENT}
import freezegun, time_machine
with {travel}:
    print(agent(), backtrail.flush(30))
print(agent(), backtrail.flush(30))
""")
    assert (done.stdout, done.stderr) == ("saved True\n" * 2, "")
    assert (stored(workspace), len(audit_list(workspace))) == (["answered"] * 2, 2)


@both_modes
def test_tracing_does_not_advance_an_auto_ticking_clock(script, monkeypatch, mode):
    monkeypatch.setenv("BACKTRAIL_WORKER", mode)
    done = script(f"""{AGENT}
import datetime, freezegun
for _ in range(2):
    with freezegun.freeze_time("2026-09-21", auto_tick_seconds=1):
        with backtrail.run("timed", limits=backtrail.Limits(seconds=1)) as run:
            run.input = range(3)
            agent()
        backtrail.flush(30)
        print(datetime.datetime.now().second, datetime.datetime.now().second)
""")
    assert (done.stdout, done.stderr) == ("0 1\n" * 2, "")


def test_without_a_home_runs_go_to_a_private_temporary_folder(script, cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in ["BACKTRAIL_DIR", *(name for name in os.environ if name.startswith("XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "file/home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    done = script(AGENT + "print(agent(), agent())")
    assert (done.stdout, len(done.stderr.splitlines())) == ("saved saved\n", 1)
    [folder] = tmp_path.glob("backtrail-*")
    assert (folder.stat().st_mode & 0o777, len(cli("runs", "--json"))) == (0o700, 2)


@pytest.mark.parametrize("mistake", ["[retention]\ndetail_days = 'long'", "[retension]\ndetail_days = 90"])
def test_a_mistake_in_a_setting_that_recording_does_not_need_stops_nothing(script, tmp_path, cli, mistake):
    (tmp_path / "backtrail.toml").write_text(mistake)
    done = script(AGENT + "backtrail.configure(env='test'); print(agent(), backtrail.flush())")
    assert (done.stdout, len(done.stderr.splitlines())) == ("saved True\n", 1)
    assert "without `retention`" in done.stderr
    cli("prune", status=2)


@pytest.mark.parametrize(
    "command",
    [
        "gunicorn app:wsgi -w 2 --preload -b fd://{fd}",
        "gunicorn app:wsgi -w 2 --preload -k gevent -b fd://{fd}",
        "uvicorn app:asgi --workers 2 --lifespan off --fd {fd}",
    ],
)
def test_a_web_server_stores_every_run(tmp_path, workspace, data_dir, monkeypatch, command):
    (tmp_path / "app.py").write_text(APP)
    monkeypatch.setenv("HOME", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        arguments = [sys.executable, "-m", *command.format(fd=fd).split()]
        with subprocess.Popen(arguments, pass_fds=[fd]) as server, httpx.Client(timeout=60) as client:
            try:
                with ThreadPoolExecutor(4) as pool:
                    replies = list(pool.map(lambda _: client.get(url).text, range(40)))
                client.close()
            finally:
                server.terminate()
    until(lambda: not workers_of(data_dir))
    assert (replies, stored(workspace)) == (["saved"] * 40, ["answered"] * 40)


def test_celery_stores_every_run(tmp_path, script, workspace, data_dir):
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "queue").mkdir()
    script("import tasks\nfor _ in range(12): tasks.task.delay()")
    command = "celery -A tasks worker -c 2 --max-tasks-per-child 4 --without-mingle --without-gossip"
    with subprocess.Popen([sys.executable, "-m", *command.split()]) as celery:
        try:
            until(lambda: len(audit_list(workspace)) == 12, 60)
        finally:
            celery.terminate()
    until(lambda: not workers_of(data_dir))
    assert stored(workspace) == ["answered"] * 12


@both_modes
def test_a_signal_that_the_agent_blocks_waits_for_it(script, workspace, monkeypatch, mode):
    monkeypatch.setenv("BACKTRAIL_WORKER", mode)
    done = script(f"""{AGENT}
import os, signal
signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the mask is inherited from whatever ran before this test
agent()
backtrail.flush(30)
stop = {{signal.SIGTERM, signal.SIGHUP}}
print(signal.pthread_sigmask(signal.SIG_BLOCK, stop))
for number in stop:
    os.kill(os.getpid(), number)
agent()
backtrail.flush(30)
print(signal.sigpending() == stop)
""")
    assert (done.stdout, done.stderr) == ("set()\nTrue\n", "")
    assert stored(workspace) == ["answered"] * 2


@both_modes
def test_a_mock_of_sleep_sees_only_the_agents_calls(script, monkeypatch, mode):
    monkeypatch.setenv("BACKTRAIL_WORKER", mode)
    done = script(f"""{AGENT}
import time
from unittest import mock
with mock.patch("time.sleep") as sleep:
    agent()
    time.sleep(2)
    backtrail.flush(30)
print(sleep.call_args_list[:3])
""")
    assert (done.stdout, done.stderr) == ("[call(2)]\n", "")
