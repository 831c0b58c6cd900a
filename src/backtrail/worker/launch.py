"""Starts the worker: as a child process where that is possible, and otherwise on threads."""

import _socket
import os
import re
import signal
import sys
from array import array
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from backtrail.errors import suppress_own
from backtrail.forks import on_fork
from backtrail.native import monotonic, sleep, start_thread
from backtrail.settings import Settings
from backtrail.worker import protocol
from backtrail.worker.channel import Channel, channel_pair

_THREAD_CAPACITY = 16 * 2**20  # the sender keeps each frame until it is stored, in this same process

children: set[int] = set()
"""The worker processes that this process has started and not yet reaped."""
on_fork(in_child=children.clear)


def reason_for_thread(settings: Settings) -> str | None:
    """Return why the worker has to run on a thread, or None if it can be a process."""
    if settings.worker == "thread":
        return "the `worker` setting asks for it"
    if not hasattr(os, "posix_spawn"):
        return "this system cannot pass a socket to a child process"
    if getattr(sys, "frozen", False) or not _python():
        return "this application has no Python to start"
    if settings.has_embedded_store:
        return "only one process at a time can open an embedded ClickHouse"
    return None


def _python() -> str | None:
    """Under uWSGI and other programs that embed Python, `sys.executable` is that program."""
    installed = Path(sys.exec_prefix, "bin", f"python{sys.version_info.major}.{sys.version_info.minor}")
    for path in (Path(sys.executable or ""), installed):
        if re.match("python|pypy", path.name.lower()) and os.access(path, os.X_OK):
            return str(path)
    return None


class WorkerProcess:
    """Controls a worker process. Forks share it, and it ends when the last of them has closed or ended."""

    def __init__(self, setup: protocol.Setup) -> None:
        first_message = protocol.message(protocol.encode(setup))
        self._control, theirs = channel_pair()
        try:
            self.pid = _spawn(theirs.fileno())
        finally:
            theirs.close()
        children.add(self.pid)
        with suppress_own(OSError):  # `connect` notices a worker that has died
            self._control.sendall(first_message, protocol.NO_SIGPIPE)

    def connect(self) -> Channel:
        """Return a new connection. Raises `OSError` if the worker has ended."""
        self._control.check()
        ours, theirs = channel_pair()
        try:
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array("i", [theirs.fileno()]))
            self._control.sendmsg([b"c"], [rights], protocol.NO_SIGPIPE | _socket.MSG_DONTWAIT)
        except OSError:
            ours.close()
            raise
        finally:
            theirs.close()
        return ours

    def close(self, seconds: float) -> int | None:
        """Let go of the worker, and wait that long for it to end. Return its exit code, if that is known."""
        self._control.close()
        deadline = monotonic() + seconds
        while (code := reap(self.pid)) is None and self.pid in children and monotonic() < deadline:
            sleep(0.001)
        return code


class WorkerThread:
    """Runs the worker in this process."""

    def __init__(self, setup: protocol.Setup, on_error: Callable[[Exception], None]) -> None:
        from backtrail.worker.service import WorkerService

        self.service = WorkerService(setup, _THREAD_CAPACITY, on_error)
        start_thread(self._run, on_error)

    def connect(self) -> Channel:
        ours, theirs = channel_pair()
        self.service.accept(theirs)
        return ours

    def close(self, seconds: float) -> None:
        self.service.finish()

    def _run(self, on_error: Callable[[Exception], None]) -> None:
        try:
            self.service.run()
        except Exception as error:
            self.service.processor.failing = True  # so that nobody waits long for it
            on_error(error)


def reap(pid: int) -> int | None:
    """Return the exit code of a worker that has just ended, and None for any other."""
    if pid not in children:
        return None
    try:
        ended, status = import_module("posix").waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # the agent ignores SIGCHLD, or has reaped it
        children.discard(pid)
        return None
    if not ended:
        return None
    children.discard(pid)
    return os.waitstatus_to_exitcode(status)


def _spawn(control: int) -> int:
    """Start the process without a fork, which would run the agent's fork hooks and copy its page tables."""
    python = _python() or sys.executable
    # The script's own folder comes last, so that its modules cannot hide the standard library's.
    folders = [*sys.path[1:], str(Path(__file__).parents[2]), *sys.path[:1]]
    path = os.pathsep.join(os.fspath(folder) or os.curdir for folder in folders)
    pid: int = import_module("posix").posix_spawn(
        python,
        # -S leaves out the start-up hooks of other tracers and debuggers.
        [python, "-P", "-S", "-W", "ignore", "-m", "backtrail.worker"],
        os.environ | {"PYTHONPATH": path},
        file_actions=[
            (os.POSIX_SPAWN_DUP2, control, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
        ],
        setpgroup=0,  # a signal to the agent's process group, such as Ctrl+C, is not for the worker
        setsigmask=(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGTTOU),
    )
    return pid
