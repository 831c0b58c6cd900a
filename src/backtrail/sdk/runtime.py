"""Owns this process's exporter: creates it on first use, renews it after a fork and closes it at exit."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from backtrail.errors import BacktrailError
from backtrail.forks import on_fork
from backtrail.log import forget_warnings, warn_of_loss
from backtrail.native import new_lock
from backtrail.sdk import guard, interceptor, process_hooks, sigterm
from backtrail.sdk.exporter import SpanExporter
from backtrail.sdk.unit_tests import away_from_real_store, remove_temporary_store
from backtrail.settings import Settings, load_recording_settings
from backtrail.worker.launch import WorkerProcess, WorkerThread
from backtrail.worker.protocol import Setup

exporter: SpanExporter | None = None  # what `get` returns once it exists; the hottest paths read it directly
settings_error: BacktrailError | None = None
exiting = False  # our exit handler has run, or will never run

_overrides: dict[str, Any] = {}
_lock = new_lock()
_resumers: list[Callable[[], object]] = []  # these undo the pause for a fork or for gevent's patching


def get() -> SpanExporter:
    return exporter or _create()


def configure(**settings: Any) -> None:
    """Set what `BACKTRAIL_*` variables and backtrail.toml would. A wrong setting raises here, at once."""
    with _lock:
        loaded, _ = load_recording_settings(_overrides | settings)
        # A relative folder means the one that it names now, wherever the agent goes later.
        folders = {name: getattr(loaded, name) for name in ("dir", "keys") if settings.get(name)}
        use_overrides(_overrides | settings | folders)


def use_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    """Store what is waiting, replace all that `configure()` has set, and return what that was."""
    global exporter, _overrides
    with _lock:
        previous, _overrides = _overrides, overrides
        retired, exporter = exporter, None
    if retired:
        retired.close()
        if retired.open:
            get().open.update(retired.open)
    return previous


def configured() -> dict[str, Any]:
    """Return the overrides with which this process records."""
    return away_from_real_store(_overrides)


def flush(timeout: float | None = None) -> bool:
    """Wait until everything recorded so far is stored, and return whether it is.

    With no timeout, wait for as long as the worker makes progress.
    """
    try:
        if interceptor.active:  # a replay's spans are not this process's to store
            return True
        current = get()
        return current.flush(timeout) if current.recording else settings_error is None
    except Exception as error:
        guard.on_error(error)
        return False


def reset() -> None:
    """Store what is waiting, then forget `configure()` and read the settings anew."""
    use_overrides({})
    forget_warnings()


def finish_late_run() -> None:
    """Store a run that an exit handler has recorded after ours. Nothing else would wait for it."""
    if threading.current_thread() is threading.main_thread():
        _close()


def _create() -> SpanExporter:
    global exporter, settings_error, exiting
    with _lock:
        if exporter is None:
            main = threading.main_thread()
            exiting = exiting or (threading.get_ident() == main.ident and not main.is_alive())
            try:
                settings, ignored = load_recording_settings(configured())
                exporter, settings_error = _new_exporter(Setup(settings, "retention" not in ignored)), None
            except (BacktrailError, OSError) as error:
                # Recording with the defaults could store what the unread settings would have masked.
                settings_error = BacktrailError(f"nothing is recorded. {error}")
                nowhere = Path(os.devnull)
                unusable = Setup(Settings(dir=nowhere, keys=nowhere, project=Path()), retention=False)
                exporter = _new_exporter(unusable, recording=False)
                warn_of_loss(str(settings_error))
        return exporter


def _new_exporter(setup: Setup, recording: bool = True, worker: WorkerProcess | None = None) -> SpanExporter:
    return SpanExporter(setup, _on_start, _on_worker_thread, recording=recording, worker=worker)


def _on_start() -> None:
    process_hooks.before_hard_exit(_close_before_exit)
    process_hooks.before_exec(_close)
    process_hooks.hide_worker_from_wait()
    if not (exporter and exporter.connection.worker) and sigterm.is_main_program_of_container():
        _store_runs_at_sigterm()
    if exiting or sigterm.may_be_killed_with_parent():
        _store_each_run_as_it_ends()


def _on_worker_thread() -> None:
    _store_runs_at_sigterm()
    process_hooks.around_gevent_patches(_pause_worker_thread, _resume)
    if exporter and exporter.settings.has_embedded_store:  # which opens no connection after its exit handler
        process_hooks.before_exit_handlers(flush)


def _store_runs_at_sigterm() -> None:
    if not exiting:  # a handler must not outlive the interpreter
        sigterm.call_before_sigterm(_flush_at_sigterm)


def _flush_at_sigterm() -> bool:
    _store_each_run_as_it_ends()  # other threads go on, and a container's process 1 outlives the signal
    return flush()


def _store_each_run_as_it_ends() -> None:
    if exporter:
        exporter.kill_expected = True


@guard.suppress_internal_errors
def _close() -> None:
    if closing := exporter:
        closing.close(partial(_replace, closing))


def _replace(closing: SpanExporter) -> None:
    global exporter
    successor = _new_exporter(closing.setup, closing.recording)
    successor.open = closing.open
    exporter = successor


def _close_before_exit() -> None:
    """Go on if a signal handler asks to exit, as a pool's processes are asked to while they end."""
    while True:
        with suppress(SystemExit):
            return _close()


@atexit.register
def _close_at_exit() -> None:
    global exiting
    exiting = True
    _store_each_run_as_it_ends()  # daemon threads go on
    _close_before_exit()
    sigterm.stop_waiting()
    remove_temporary_store()


def _pause_worker_thread() -> None:
    worker = exporter and exporter.connection.worker
    if isinstance(worker, WorkerThread) and worker.service.processor.pause():
        _resumers.append(worker.service.processor.resume)


def _resume() -> None:
    while _resumers:
        _resumers.pop()()


def _before_fork() -> None:
    """Come to rest before a fork, so that the child inherits no half-made connection and no held lock."""
    if exporter:
        connection = exporter.connection
        connection.was_forked = True
        _pause_worker_thread()
        connection.lock.acquire()
        _resumers.append(connection.lock.release)


def _after_fork_in_child() -> None:
    global exporter, _lock
    _resumers.clear()
    _lock = new_lock()
    if inherited := exporter:
        exporter = _new_exporter(inherited.setup, inherited.recording, inherited.connection.leave_to_parent())


on_fork(_before_fork, _resume, _after_fork_in_child, outer=True)
