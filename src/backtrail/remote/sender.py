"""Sends the outbox and the audit journal to the server, from a thread."""

import contextlib
import math
import random
import time
from collections.abc import Sequence

from backtrail.audit import entries
from backtrail.errors import BacktrailError, Denied, TooLarge
from backtrail.log import warn_once
from backtrail.native import NativeCondition, sleep, start_thread
from backtrail.remote.client import ServerClient
from backtrail.remote.queue import OutboxQueue, Queued
from backtrail.remote.queued_runs import QueuedRuns
from backtrail.remote.wire import AUDIT_PATH, BATCHES_PATH, audit_frames
from backtrail.store.sqlite.audit import Journal

IDLE_SECONDS = 1.0  # the journal, and what other processes left, are looked at this often
FIRST_BACKOFF, LONGEST_BACKOFF = 0.25, 30.0
AWAITED_BACKOFF = 0.5  # the longest while someone waits in `deliver`
REPLY_SECONDS = 30
CLEAR_SECONDS, TIDY_SECONDS = 10, 60


def _is_refusal(error: BacktrailError) -> bool:
    """Return whether the server read the request and will never accept it, so that retrying is useless."""
    return type(error) in (BacktrailError, TooLarge)


class Sender:
    """Sends in rounds. A round that succeeds has sent all that was waiting when it began."""

    def __init__(self, queue: OutboxQueue, runs: QueuedRuns, journal: Journal, client: ServerClient) -> None:
        self.last_refusal = -math.inf
        self._queue, self._runs, self._journal, self._client = queue, runs, journal, client
        self._changed = NativeCondition()
        self._has_thread = False
        self._begun = self._succeeded = self._gave_up = 0  # numbers of rounds
        self._waiters = 0
        self._has_news = self._stopped = False
        self._progress_at = self._cleared_at = 0.0
        self._tidied_at = -math.inf

    def nudge(self) -> None:
        with self._changed:
            self._wake()

    def _wake(self) -> None:
        self._has_news = True
        self._changed.notify_all()
        if not self._has_thread:
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread once it is exiting
                start_thread(self._run)
                self._has_thread = True

    def deliver(self, timeout: float, stall: float | None) -> bool:
        started = time.monotonic()
        with self._changed:
            awaited = self._begun + 1
            self._wake()
        if not self._has_thread:
            return self._round()
        with self._changed:
            self._waiters += 1
            try:
                while max(self._succeeded, self._gave_up) < awaited:
                    stalls_at = max(started, self._progress_at) + (math.inf if stall is None else stall)
                    if (left := min(started + timeout, stalls_at) - time.monotonic()) <= 0:
                        if stalls_at <= time.monotonic():
                            self._warn(f"Traces are waiting on disk. {self._client.url} does not answer.")
                        break
                    self._changed.wait(min(left, IDLE_SECONDS))
                return self._succeeded >= awaited
            finally:
                self._waiters -= 1

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        backoff = FIRST_BACKOFF
        while not self._stopped:
            if self._round():
                backoff = FIRST_BACKOFF
                with self._changed:
                    self._changed.wait_for(lambda: self._has_news or self._stopped, IDLE_SECONDS)
                continue
            pause, backoff = backoff * random.uniform(0.5, 1), min(backoff * 2, LONGEST_BACKOFF)
            sleep(min(pause, AWAITED_BACKOFF))
            with self._changed:
                self._changed.wait_for(lambda: self._waiters or self._stopped, pause - AWAITED_BACKOFF)

    def _round(self) -> bool:
        with self._changed:
            self._begun += 1
            self._has_news = False
        failure: Exception | None = None
        try:
            self._send_all()
        except Exception as error:
            failure = error
            self._report(error)
        with self._changed:
            if failure is None:
                self._succeeded = self._begun
            elif isinstance(failure, BacktrailError) and (
                isinstance(failure, Denied) or _is_refusal(failure)
            ):
                self._gave_up = self._begun
            self._changed.notify_all()
        return failure is None

    def _send_all(self) -> None:
        self._queue.queue_losses()
        through = self._queue.last_id()  # read first, so that no batch arrives before its audit entries
        try:
            self._journal.forward(self._send_audit)
        except BacktrailError as error:
            if _is_refusal(error):  # the entries stay in the journal, and hold up no trace
                self._send_queue(through)
            raise
        self._send_queue(through)
        self._queue.note_error(None)
        self._queue.shrink()
        if self._progress_at > self._cleared_at and time.monotonic() > self._cleared_at + CLEAR_SECONDS:
            self._cleared_at = time.monotonic()
            self._queue.truncate_log()
        if time.monotonic() > self._tidied_at + TIDY_SECONDS:
            self._tidied_at = time.monotonic()
            self._runs.tidy()

    def _send_audit(self, chained: list[entries.ChainEntry]) -> None:
        for frame in audit_frames(chained):
            self._post(AUDIT_PATH, frame)

    def _send_queue(self, through: int) -> None:
        oldest = 0
        while not self._stopped and (waiting := self._queue.first_waiting(through)):
            if oldest and waiting > oldest:  # whichever process sent it
                self._progress_at = time.monotonic()
            oldest = waiting
            if not (claimed := self._queue.claim(through)):
                sleep(0.02)
                continue
            try:
                self._send(claimed)
            except BacktrailError:
                self._queue.release(claimed)
                raise

    def _send(self, claimed: Sequence[Queued]) -> None:
        try:
            self._post(BATCHES_PATH, b"".join(each.frame for each in claimed))
        except BacktrailError as error:
            if not _is_refusal(error):
                raise
            if len(claimed) > 1:
                for each in claimed:
                    self._send([each])
            else:
                self.last_refusal = time.monotonic()
                self._queue.set_aside(claimed[0], str(error))
                self._warn(f"The server refused a batch, which is set aside. {error}")
        else:
            self._queue.remove(claimed)

    def _post(self, path: str, frames: bytes) -> None:
        self._client.upload(path, frames, REPLY_SECONDS)
        self._progress_at = time.monotonic()

    def _report(self, error: Exception) -> None:
        message = str(error) if isinstance(error, BacktrailError) else f"Unexpected {type(error).__name__}."
        self._warn(f"Traces are waiting on disk. {message}")
        with contextlib.suppress(BacktrailError):  # the file itself may be the failure
            self._queue.note_error(message)

    def _warn(self, message: str) -> None:
        warn_once(f"{message} `backtrail outbox` says more.", key=f"outbox {self._client.url}")
