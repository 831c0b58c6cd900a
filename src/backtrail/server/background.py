"""Runs the server's periodic jobs, each in a thread of its own."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from backtrail.api.audit import asker
from backtrail.diagnosis import unreported
from backtrail.errors import BacktrailError
from backtrail.evals.stored_checks import read_checks
from backtrail.evals.stored_runs import RunChecker
from backtrail.explain.new_reports import ReportExplainer
from backtrail.log import log_crash
from backtrail.metrics.totals import grouped
from backtrail.retention.policy import prune_when_due
from backtrail.server.alerts import post_new_findings, post_new_problems
from backtrail.server.errors import log
from backtrail.server.masking_pool import MaskingPool
from backtrail.store.interface import StoredRun
from backtrail.store.new_runs import NewRuns
from backtrail.trace.times import now, to_us
from backtrail.workspace import Workspace

_Work = Callable[[list[StoredRun]], object]

TIDY_SECONDS = 0.5
BURST_SECONDS = 10  # tidying lets a burst of uploads go first, but not a lasting load
ALERT_SECONDS = 15
RETENTION_SECONDS = 60
NEW_RUNS_SECONDS = 1
EXPLAIN_SECONDS = 3
KEYS_SECONDS = 2
_CHECKED_AT_ONCE = 100
_PAUSE_WHEN_BUSY = 19  # times as long as the work took
_FINISH_SECONDS = 2  # all jobs may be cut short, as they may by a crash


@contextmanager
def background_jobs(workspace: Workspace, pool: MaskingPool, busy: Callable[[], bool]) -> Iterator[None]:
    stopping = threading.Event()

    def tidy() -> None:
        wait_until = time.monotonic() + BURST_SECONDS
        while busy() and time.monotonic() < wait_until and not stopping.wait(TIDY_SECONDS):
            pass
        while not stopping.is_set() and pool.tidy():
            pass

    def following(new: NewRuns, size: int, work: _Work) -> Callable[[], None]:
        return partial(_work_on_new_runs, new, size, work, busy, stopping)

    explainer = ReportExplainer(workspace)

    def explain_new_reports() -> None:
        asker.set("the server's judge")
        explainer.explain_new_reports()

    store, checks = workspace.store, read_checks(workspace)
    suspects = NewRuns(store, unreported.JOB, exclusive=True)
    jobs: list[tuple[Callable[[], object], float]] = [
        (tidy, TIDY_SECONDS),
        (lambda: post_new_findings(workspace), ALERT_SECONDS),
        (lambda: post_new_problems(workspace), ALERT_SECONDS),
        (
            following(suspects, unreported.RUNS_AT_ONCE, partial(unreported.note_suspects, store)),
            NEW_RUNS_SECONDS,
        ),
        (lambda: prune_when_due(workspace.store, workspace.settings.retention), RETENTION_SECONDS),
        (explain_new_reports, EXPLAIN_SECONDS),
        (lambda: workspace.keys.follow_rotation(), KEYS_SECONDS),  # a server may never seal anything itself
    ]
    # Checks that ask the judge go apart, so that the others never wait for it.
    for asks_judge, some in grouped(checks, lambda check: check.asks_judge).items():
        checker = RunChecker(workspace, some)
        new = NewRuns(store, "judged checks" if asks_judge else "checks", start=to_us(now()), exclusive=True)
        jobs.append((following(new, checker.batch_size(_CHECKED_AT_ONCE), checker.check), NEW_RUNS_SECONDS))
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


def _work_on_new_runs(
    new: NewRuns, size: int, work: _Work, busy: Callable[[], bool], stopping: threading.Event
) -> None:
    asker.set("the server's checks")  # for the audit log, if one opens a whole value
    started = time.thread_time()
    for runs in new.batches(size):
        try:
            work(runs)
        except BacktrailError:  # such as a store that is down, so these runs come again
            raise
        except Exception as error:  # one odd run must not hold up all later ones
            log_crash(error)
        # Uploads and pages need the same interpreter, so this takes only a share of its time.
        if stopping.wait((time.thread_time() - started) * (_PAUSE_WHEN_BUSY if busy() else 1)):
            return
        started = time.thread_time()


def _warm_up(workspace: Workspace) -> None:
    with suppress(Exception):  # the first upload meets the same fault, and reports it
        workspace.pipeline.learn([])
        workspace.remasker.catch_up(adopt=True)  # what a crash left undone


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
