"""What the server does unasked, each in a thread of its own."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from backtrail.errors import BacktrailError
from backtrail.retention.policy import prune_when_due
from backtrail.server.alerts import post_new_findings
from backtrail.server.errors import log, log_crash
from backtrail.workspace import Workspace

TIDY_SECONDS = 0.5
BURST_SECONDS = 10  # tidying lets a burst of uploads go first, but not a lasting load
ALERT_SECONDS = 15
AGEING_SECONDS = 60
_FINISH_SECONDS = 2  # all chores may be cut short, as they may by a crash


@contextmanager
def background_jobs(workspace: Workspace, busy: Callable[[], bool]) -> Iterator[None]:
    stopping = threading.Event()

    def tidy() -> None:
        patient_until = time.monotonic() + BURST_SECONDS
        while busy() and time.monotonic() < patient_until and not stopping.wait(TIDY_SECONDS):
            pass
        while workspace.store.tidy() and not stopping.is_set():
            pass

    chores: list[tuple[Callable[[], object], float]] = [
        (tidy, TIDY_SECONDS),
        (lambda: post_new_findings(workspace), ALERT_SECONDS),
        (lambda: prune_when_due(workspace.store, workspace.settings.retention), AGEING_SECONDS),
    ]
    threads = [threading.Thread(target=_repeat, args=(*chore, stopping), daemon=True) for chore in chores]
    threads.append(threading.Thread(target=_warm_up, args=(workspace,), daemon=True))
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopping.set()
        for thread in threads:
            thread.join(_FINISH_SECONDS)


def _warm_up(workspace: Workspace) -> None:
    with suppress(Exception):  # the first upload meets the same fault, and reports it
        workspace.pipeline.learn([])
        workspace.remasker.catch_up()  # what a crash left undone


def _repeat(chore: Callable[[], object], seconds: float, stopping: threading.Event) -> None:
    """A failure is logged when it first appears, not on every round."""
    last_failure = None
    while not stopping.is_set():
        try:
            chore()
            last_failure = None
        except Exception as error:
            if repr(error) != last_failure and isinstance(error, BacktrailError):
                log.warning("%s", error)
            elif repr(error) != last_failure:
                log_crash(error)
            last_failure = repr(error)
        stopping.wait(seconds)
