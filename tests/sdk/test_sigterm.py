"""SIGTERM ends a process that has no handler, whatever it is doing, and its finished runs are stored."""

import os
import platform
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from backtrail.api.runs import runs
from tests.waiting import until, workers_of

AGENT = """
import backtrail, os, re, signal, sqlite3, sys, time

def agent():
    with backtrail.run("agent"): pass

def ready():
    os.write(1, b"ready\\n")
"""
ENDLESS_QUERY = "with recursive c(x) as (select 1 union all select x + 1 from c) select count(*) from c"
CONTAINER = ["unshare", "--map-root-user", "--pid", "--kill-child"]
both_modes = pytest.mark.parametrize("mode", ["process", "thread"])
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@contextmanager
def running(source, mode, before=()):
    command, environment = [*before, sys.executable, "-c", AGENT + source], {"BACKTRAIL_WORKER": mode}
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, start_new_session=True
    ) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield process
        finally:
            process.kill()


def terminate_when_busy(process):
    agent = psutil.Process(process.pid)
    before = agent.cpu_times().user
    until(lambda: agent.cpu_times().user > before + 0.05)
    process.terminate()


@pytest.fixture
def container():
    if sys.platform != "linux" or subprocess.run([*CONTAINER, "true"], check=False).returncode:
        pytest.skip("this user cannot make a process namespace")
    return CONTAINER


@both_modes
@pytest.mark.parametrize(
    "call",
    [
        pytest.param(f"sqlite3.connect(':memory:').execute('{ENDLESS_QUERY}')", id="without the GIL"),
        pytest.param("re.match('(a+)+b', 'a' * 99)", id="with the GIL", marks=on_linux),
    ],
)
def test_a_signal_to_the_group_ends_a_c_call_and_runs_are_stored(workspace, data_dir, mode, call):
    with running(f"agent(); ready(); {call}", mode) as process:
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(30) == -signal.SIGTERM
    until(lambda: not workers_of(data_dir))
    assert len(runs(workspace)) == 1


@on_linux
def test_sigterm_ends_a_c_call_that_never_lets_python_run(workspace):
    source = "agent(); backtrail.flush(); ready(); sum(range(10**18))"
    with running(source, "thread") as process:
        terminate_when_busy(process)
        assert process.wait(30) == -signal.SIGTERM
    assert len(runs(workspace)) == 1


def test_sigterm_does_not_crash_an_agent_whose_threads_run_generators(workspace):
    source = """
import json, random, threading
def descend(depth): return sum(map(descend, [depth - 1])) + sum(n for n in range(3)) if depth else 0
def work():
    while True: descend(random.randrange(30)); json.dumps({"a": [1, 2]}, indent=1)
agent(); backtrail.flush(); agent()
threading.Thread(target=work, daemon=True).start()
ready(); work()
"""
    with running(source, "thread") as process:
        terminate_when_busy(process)
        assert process.wait(30) == -signal.SIGTERM
    assert len(runs(workspace)) == 2


@on_linux
def test_repeated_signals_do_not_cut_the_wait_short(workspace):
    with running("agent(); ready(); time.sleep(60)", "thread") as process:
        until(lambda: process.terminate() or process.poll() is not None)
        assert process.returncode == -signal.SIGTERM
    assert len(runs(workspace)) == 1


@pytest.mark.parametrize("processor", [platform.machine(), "one without machine code"])
@pytest.mark.parametrize("send", ["os.kill(os.getpid(), 15)", "signal.raise_signal(15)"])
def test_a_handler_that_restores_the_default_and_signals_again_loses_no_run(workspace, processor, send):
    source = f"""
import platform
platform.machine = lambda: "{processor}"
def clean_up(*_):
    agent(); signal.signal(signal.SIGTERM, signal.SIG_DFL); {send}; os.write(1, b"went on")
signal.signal(signal.SIGTERM, clean_up)
agent(); ready(); time.sleep(60)
"""
    with running(source, "thread") as process:
        process.terminate()
        assert (process.wait(30), process.stdout.read()) == (-signal.SIGTERM, b"")
    assert len(runs(workspace)) == 2


@on_linux
def test_a_child_that_is_terminated_as_it_is_forked_ends_and_its_parent_goes_on(data_dir):
    source = """
agent(); backtrail.flush()
for _ in range(30):
    if not (child := os.fork()): time.sleep(20); os._exit(0)
    os.kill(child, signal.SIGTERM)
    assert os.waitpid(child, 0)[1] == signal.SIGTERM
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
ready()
"""
    with running(source, "thread") as process:
        assert process.wait(30) == 0


ON_A_THREAD_OF_A_C_LIBRARY = """
import ctypes
libc = ctypes.CDLL(None)
libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, libc.sleep, 600)
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
agent()"""


@pytest.mark.parametrize(
    "start",
    [
        "thread = threading.Thread(target=agent); thread.start(); thread.join()",
        "agent(); [signal.signal(number, signal.SIG_DFL) for number in signal.valid_signals() - {9, 19}]",
        ON_A_THREAD_OF_A_C_LIBRARY,
    ],
    ids=["first span on another thread", "all signals reset", "signal on a thread of a C library"],
)
@on_linux
def test_sigterm_waits_where_the_main_thread_does_not_handle_it(workspace, start):
    with running(f"import threading\n{start}; ready(); time.sleep(60)", "thread") as process:
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    assert len(runs(workspace)) == 1


@on_linux
def test_sigurg_alone_does_not_end_the_process(data_dir):
    with running("agent(); signal.raise_signal(signal.SIGURG); agent(); ready()", "thread") as process:
        assert process.wait(30) == 0


@on_linux
def test_sigterm_waits_as_long_as_the_worker_makes_progress_and_starts_no_write(workspace, tmp_path):
    source = f"""
import threading
from backtrail.processing.pipeline import Pipeline
from backtrail.sdk import sigterm
write = Pipeline.write
def write_slowly(*args):
    Pipeline.write = write; time.sleep(6.5); write(*args)
@backtrail.tool(effect="write")
def pay(): open({str(tmp_path / "paid")!r}, "w").close()
def pay_after_sigterm():
    while not sigterm._ending: time.sleep(0.01)
    pay()
threading.Thread(target=pay_after_sigterm).start()
Pipeline.write = write_slowly
agent(); ready(); time.sleep(60)
"""
    with running(source, "thread") as process:
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    assert "agent" in [run.summary.agent for run in runs(workspace)]
    assert not (tmp_path / "paid").exists()


def test_what_a_daemon_does_neither_ends_the_process_nor_disarms_sigterm(data_dir):
    source = """
agent(); backtrail.flush()
os.closerange(3, 256); os.setgid(os.getgid())  # the C library signals each thread to change its group
os.system("kill -STOP $PPID; kill -CONT $PPID")
time.sleep(1.3); ready(); time.sleep(60)
"""
    with running(source, "thread") as process:
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


def test_a_container_that_stops_with_its_agent_loses_no_finished_run(workspace, container):
    source = "for _ in range(300): agent()\nready(); time.sleep(60)"
    with running(source, "process", [*container, "sh", "-c", '"$@"; exit $?', "init"]) as process:
        [init] = psutil.Process(process.pid).children()
        init.children()[0].terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert len(runs(workspace, limit=0)) == 300


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("parent_records", [False, True])
def test_a_container_that_stops_loses_no_run_of_a_child_process(workspace, container, method, parent_records):
    child = AGENT + "for _ in range(20): agent()\nready(); os.kill(os.getppid(), 15); time.sleep(60)"
    source = f"""
import multiprocessing
if {parent_records}: agent()
multiprocessing.get_context("{method}").Process(target=exec, args=({child!r}, {{}})).start()
time.sleep(60)
"""
    with running(source, "process", [*container, "sh", "-c", '"$@"; exit $?', "init"]) as process:
        assert process.wait(30) == 128 + signal.SIGTERM
    assert len(runs(workspace, limit=0)) == 20 + parent_records


def test_a_handler_that_exits_does_not_cut_the_wait_at_exit_short(workspace, container):
    source = """
import atexit
signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
agent(); ready()
atexit.register(signal.setitimer, signal.ITIMER_REAL, 0.02)
"""
    with running(source, "process", container) as process:
        process.wait(30)
    assert len(runs(workspace)) == 1


def test_a_container_that_ends_loses_no_run_that_a_daemon_thread_has_finished(workspace, container):
    source = """
import threading
def work():
    while True: agent(); os.write(1, b"."); time.sleep(0.005)
agent(); ready(); threading.Thread(target=work, daemon=True).start()
"""
    with running(source, "process", container) as process:
        finished = process.stdout.read().count(b".")
    assert len(runs(workspace, limit=0)) > finished


@both_modes
def test_process_1_ignores_sigterm_as_untraced_and_loses_no_run_when_killed(workspace, container, mode):
    source = """
agent(); os.kill(1, 15); backtrail.flush(); time.sleep(0.3)
for _ in range(20): agent()
ready(); time.sleep(60)
"""
    with running(source, mode, container) as process:
        psutil.Process(process.pid).children()[0].kill()
        process.wait(30)
    assert len(runs(workspace, limit=0)) == 21
