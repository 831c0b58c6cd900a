"""This process's writer: made at the first span, renewed after a fork, and emptied when the process ends."""

import atexit
import os
import signal
import threading
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from backtrail.errors import BacktrailError
from backtrail.sdk import guard, interceptor

if TYPE_CHECKING:
    from backtrail.sdk.processor import BatchProcessor, Job

_FORK_WAIT_S = 5.0
_MOST_JOBS = 10_000

made: "BatchProcessor | None" = None  # what `get` gives once it is made; the hottest paths read it directly
_overrides: dict[str, Any] = {}
_lock = threading.RLock()
_held_for_fork: list[threading.Lock] = []
_exited = False
settings_fault: BacktrailError | None = None


def get() -> "BatchProcessor":
    return made or _make()


def configure(**settings: Any) -> None:
    """Sets what `BACKTRAIL_*` variables and backtrail.toml would. A wrong setting raises here, at once."""
    from backtrail.settings import load_settings

    with _lock:
        loaded = load_settings(_overrides | settings)
        # A relative folder means the one that it names now, wherever the agent goes later.
        folders = {name: getattr(loaded, name) for name in ("dir", "keys") if settings.get(name)}
        _overrides.update(settings | folders)
        _retire()


def configured() -> dict[str, Any]:
    return dict(_overrides)


def flush(timeout: float | None = None) -> bool:
    """Waits until everything recorded so far is stored, and returns whether it is.

    With no timeout it waits for as long as the writer makes progress.
    """
    try:
        if interceptor.active:  # a replay's spans are not this process's to store
            return True
        writer = get()
        return writer.flush(timeout) if writer.recording else settings_fault is None
    except Exception as error:
        guard.on_error(error)
        return False


def reset() -> None:
    """Stores what is waiting, then forgets `configure()` and reads the settings anew."""
    with _lock:
        _overrides.clear()
        _retire()


def later(job: "Job") -> None:
    """Runs on the writer's thread, again while the store is unavailable. `flush` waits for it."""
    writer = get()
    if writer.recording:
        if len(writer.jobs) < _MOST_JOBS:
            writer.jobs.append(job)
        else:
            writer.backlog.losses["feedback_queue_full"] += 1
        start(writer)


def start(writer: "BatchProcessor") -> None:
    if _exited:
        _store_at_once(writer)
    elif not writer.started:
        _watch_hard_exits()
        writer.start()


def _store_at_once(writer: "BatchProcessor") -> None:
    """Exit handlers registered before ours run after it, and nothing would wait for a thread."""
    ends_a_run = not writer.open or any(span.parent is None for span, _, _ in writer.backlog.spans.copy())
    if ends_a_run and threading.current_thread() is threading.main_thread():
        writer.finish()


def _retire() -> None:
    global made
    retired, made = made, None
    if retired:
        retired.close()
        if retired.open:
            get().open.update(retired.open)


def _make() -> "BatchProcessor":
    global made, settings_fault
    from pathlib import Path

    from backtrail.sdk.processor import BatchProcessor
    from backtrail.settings import Settings, load_settings

    _watch_forks()
    with _lock:
        if made is None:
            try:
                made, settings_fault = BatchProcessor(load_settings(_overrides)), None
            except (BacktrailError, OSError) as error:
                # Recording with the defaults could store what the unread settings would have masked.
                settings_fault = BacktrailError(f"nothing is recorded. {error}")
                guard.warn(str(settings_fault))
                nowhere = Path(os.devnull)
                made = BatchProcessor(Settings(dir=nowhere, keys=nowhere, project=Path()), recording=False)
        return made


@cache
def _watch_hard_exits() -> None:
    """Forked workers, those of multiprocessing among them, end by `os._exit`, which skips exit handlers."""
    leave = os._exit

    def finish_and_leave(status: int) -> NoReturn:
        try:
            _finish()
        finally:
            leave(status)

    os._exit = finish_and_leave


@cache
def _watch_forks() -> None:
    from backtrail.forks import on_fork

    on_fork(_rest_for_fork, _resume_after_fork, _renew_in_child, outer=True)


def _rest_for_fork() -> None:
    """A child must not inherit a lock, or a half-imported module, from a thread that it does not have."""
    if made and not made.failing:
        locks = (made.turnstile, made.working)
        _held_for_fork.extend([lock for lock in locks if lock.acquire(timeout=_FORK_WAIT_S)])


def _resume_after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


def _renew_in_child() -> None:
    global made, _lock
    _held_for_fork.clear()
    _lock = threading.RLock()
    if made:
        made = made.successor()


@guard.suppress_internal_errors
def _finish() -> None:
    if made:
        made.finish()


def _finish_and_die(number: int, frame: object) -> None:
    # A handler set after ours may call it as "the previous one", and then decides itself how to end.
    if signal.getsignal(number) is not _finish_and_die:
        return
    signal.signal(number, signal.SIG_DFL)
    _finish()
    os.kill(os.getpid(), number)


@atexit.register
@guard.suppress_internal_errors
def _finish_and_close() -> None:
    global made, _exited
    if closing := made:
        closing.close()
        made = closing.successor()
        made.open = closing.open
    _exited = True


if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
    with suppress(ValueError):  # only the main thread may set a handler
        signal.signal(signal.SIGTERM, _finish_and_die)
