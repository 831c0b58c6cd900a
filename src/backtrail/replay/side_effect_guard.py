"""An audit hook that refuses network connections, new processes and file writes. It cannot be removed.

It guards against an agent's ordinary side effects. It is no sandbox for hostile code.
"""

import os
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any

import platformdirs

_NETWORK = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_PROCESSES = {"subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn", "os.startfile"}
_PROCESSES |= {"os.fork", "os.forkpty", "os.kill", "os.killpg", "_winapi.CreateProcess"}
_ONE_PATH = {"open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"}
_ONE_PATH |= {"os.chmod", "os.chown", "os.utime", "os.chflags", "os.setxattr", "os.removexattr"}
_TWO_PATHS = {"os.rename", "os.link", "os.symlink"}
_TEMPORARY = {"tempfile.mkstemp", "tempfile.mkdtemp"}
_WATCHED = frozenset(_NETWORK | _PROCESSES | _ONE_PATH | _TWO_PATHS | _TEMPORARY)

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_DEVICES = {os.devnull, "/dev/stdout", "/dev/stderr", "/dev/tty"}
_MAY_WRITE = {"importlib", "_frozen_importlib_external", "logging", "loguru"}
_MAY_START = {"ctypes", "platform", "uuid"}  # they ask ldconfig, uname and ip about the machine
_SQL_WRITES = {
    sqlite3.SQLITE_INSERT,
    sqlite3.SQLITE_UPDATE,
    sqlite3.SQLITE_DELETE,
    sqlite3.SQLITE_ALTER_TABLE,
}
_SQL_WRITES |= {sqlite3.SQLITE_DROP_TABLE, sqlite3.SQLITE_DROP_INDEX, sqlite3.SQLITE_DROP_VIEW}
_MOST_REFUSALS = 20

_lifted = ContextVar("backtrail.fence", default=False)


class SideEffectRefused(PermissionError):
    """An `OSError`, so that code which can do without a cache or a metric goes on as it would offline."""


class SideEffectGuard:
    def __init__(self, is_live: Callable[[], bool], own_folder: Path) -> None:
        self.refusals: list[str] = []
        self.importing = True
        self._is_live = is_live
        self._own_folder = own_folder
        self._temporary_folder = Path(tempfile.gettempdir()).resolve()
        self._caches = platformdirs.user_cache_path().resolve()
        self._temporary: set[Path] = set()

    def put_up(self) -> None:
        sys.addaudithook(self._audit)
        sqlite3.connect = sqlite3.dbapi2.connect = self._guarding_databases(sqlite3.connect)
        with suppress(ImportError):
            import _posixsubprocess

            # multiprocessing's `spawn` raises no event, and its child would run the real tools.
            _posixsubprocess.fork_exec = self._guarding_starts(_posixsubprocess.fork_exec)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        token = _lifted.set(True)
        try:
            yield
        finally:
            _lifted.reset(token)

    def _is_open(self) -> bool:
        return _lifted.get() or self._is_live()

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _WATCHED or (event == "open" and not args[2] & _WRITING):
            return
        if event in _TEMPORARY:
            if (path := _resolved(args[0])).parent == self._temporary_folder:
                self._temporary.add(path)
        elif self._is_open():
            return
        elif event in _NETWORK:
            address = args[1]
            if address is not None:  # else it is sent down a connection that was allowed
                self._refuse(f"a connection to {_address(address)}")
        elif event in _PROCESSES:
            if _MAY_START.isdisjoint(_libraries_at_work()):
                self._refuse("a signal to a process" if "kill" in event else "a new process")
        else:
            for path in args[: 2 if event in _TWO_PATHS else 1]:
                self._check_write(event, path)

    def _check_write(self, event: str, given: Any) -> None:
        if isinstance(given, int) or os.fsdecode(given) in _DEVICES:
            return
        path, libraries = _resolved(given), _libraries_at_work()
        harmless = (
            not self._temporary.isdisjoint((path, *path.parents))
            or not _MAY_WRITE.isdisjoint(libraries)
            or (event == "open" and path == self._temporary_folder)
            or (event == "os.mkdir" and (self.importing or path.is_dir()))
            or (self.importing and path.is_relative_to(self._caches))
            or (event in ("os.remove", "os.rmdir") and _is_within_rmtree())
        )
        if not harmless:
            ours = path.is_relative_to(self._own_folder) or self._own_folder.is_relative_to(path)
            self._refuse(f"a change to the file {path.name}", noted=not ours)

    def _refuse(self, what: str, *, noted: bool = True) -> None:
        if noted:
            self._note(what)
        raise SideEffectRefused(f"a replay refuses {what} outside a tool")

    def _note(self, what: str) -> None:
        if what not in self.refusals and len(self.refusals) < _MOST_REFUSALS:
            self.refusals.append(what)

    def _guarding_starts(self, start: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any) -> Any:
            self._audit("os.spawn", args)
            return start(*args)

        return guarded

    def _guarding_databases(self, connect: Callable[..., Any]) -> Any:
        """SQLite writes from C. An agent may open its database and declare its tables, and change no row."""

        def authorize(action: int, table: str | None, _: object, database: str | None, __: object) -> int:
            own = (table or "").startswith("sqlite_") or database == "temp"
            if action not in _SQL_WRITES or own or self._is_open():
                return sqlite3.SQLITE_OK
            self._note(f"a change to the SQLite table {table}")
            return sqlite3.SQLITE_DENY

        @wraps(connect)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            connection = connect(*args, **kwargs)
            if sqlite3.Cursor(connection).execute("PRAGMA database_list").fetchone()[2]:  # it has a file
                connection.set_authorizer(authorize)
            return connection

        return guarded


def _resolved(path: Any) -> Path:
    return Path(os.fsdecode(path)).resolve()


def _address(address: Any) -> str:
    return f"{address[0]}:{address[1]}" if isinstance(address, tuple) else "a local socket"


def _frames_at_work() -> Iterator[tuple[str, FrameType]]:
    """The standard library's frames, with their packages, between the event and the code that called it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names or package in _MAY_WRITE:
            yield package, frame
        elif module != __name__:
            return
        frame = frame.f_back


def _libraries_at_work() -> set[str]:
    return {package for package, _ in _frames_at_work()}


def _is_within_rmtree() -> bool:
    """It removes by names relative to an open folder, and that folder has been checked."""
    return any(
        package == "shutil" and "rmtree" in frame.f_code.co_name for package, frame in _frames_at_work()
    )
