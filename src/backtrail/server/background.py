"""Runs the server's periodic jobs, each in a thread of its own."""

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
RETENTION_SECONDS = 60
_FINISH_SECONDS = 2  # all jobs may be cut short, as they may by a crash


@contextmanager
def background_jobs(workspace: Workspace, busy: Callable[[], bool]) -> Iterator[None]:
    stopping = threading.Event()

    def tidy() -> None:
        wait_until = time.monotonic() + BURST_SECONDS
        while busy() and time.monotonic() < wait_until and not stopping.wait(TIDY_SECONDS):
            pass
        while workspace.store.tidy() and not stopping.is_set():
            pass

    jobs: list[tuple[Callable[[], object], float]] = [
        (tidy, TIDY_SECONDS),
        (lambda: post_new_findings(workspace), ALERT_SECONDS),
        (lambda: prune_when_due(workspace.store, workspace.settings.retention), RETENTION_SECONDS),
    ]
    threads = [threading.Thread(target=_repeat, args=(*job, stopping), daemon=True) for job in jobs]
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


def _repeat(job: Callable[[], object], seconds: float, stopping: threading.Event) -> None:
    """Run a job until the server stops. A failure is logged once, not on every round."""
    last_failure = None
    while not stopping.is_set():
        try:
            job()
            last_failure = None
        except Exception as error:
            if repr(error) != last_failure and isinstance(error, BacktrailError):
                log.warning("%s", error)
            elif repr(error) != last_failure:
                log_crash(error)
            last_failure = repr(error)
        stopping.wait(seconds)
