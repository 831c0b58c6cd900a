"""Queues background jobs in the table `chores`. +1 opens a job and -1 closes it, so merges remove it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, NamedTuple

from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.liveness import this_process
from backtrail.trace.times import now, to_us

JobKind = Literal[
    "write",  # a change began at `time`; if `process` never finishes it, another does
    "recheck",  # a change ended at `time`, and a lagging replica may have served its reads
    "behind",  # the run's row lags behind its spans
    "running",  # `process` last sent spans at `time`
    "remask",  # a `RemaskTask`: `time` is its nonce, and `number` holds its flags
    # What a sweep must remove of the run that was stored at `time`:
    "values",
    "spans",
    "feedback",
    "rows",  # those below the revision `number`
    "run",
]


class Job(NamedTuple):
    job: JobKind
    run: str
    time: int
    number: int = 0
    process: str = ""


Changes = list[tuple[Job, int]]
_COLUMNS = ", ".join(Job._fields)


def open_jobs(database: ClickHouseDatabase, where: str, /, **values: object) -> dict[Job, int]:
    """Return the open jobs with their counts. A race can close one twice, and a retry can open it twice."""
    rows = database.rows(
        f"SELECT {_COLUMNS}, sum(open) AS times FROM chores WHERE {where} GROUP BY ALL HAVING times != 0",
        **values,
    )
    return {Job(*row[:-1]): row[-1] for row in rows}


def closing(jobs: Mapping[Job, int]) -> Changes:
    return [(job, -times) for job, times in jobs.items()]


def change_jobs(database: ClickHouseDatabase, changes: Changes) -> None:
    database.insert("chores", (*Job._fields, "open"), [(*job, times) for job, times in changes])


def rechecks(database: ClickHouseDatabase, runs: Iterable[str]) -> Changes:
    """Return the jobs that look at changed runs again. The embedded engine has no replica that could lag."""
    time = to_us(now())
    return [] if database.address.embedded else [(Job("recheck", run, time), 1) for run in runs]


@contextmanager
def changing(database: ClickHouseDatabase, runs: Iterable[str]) -> Iterator[Changes]:
    """Take the place of a transaction: if the block is interrupted, `catch_up` finishes the change.

    Yields a list to which the block adds its follow-up jobs.
    """
    began, nonce, process = to_us(now()), int.from_bytes(os.urandom(6)), this_process()
    markers = {Job("write", run, began, nonce, process): 1 for run in runs}
    change_jobs(database, list(markers.items()))
    left: Changes = []
    yield left
    change_jobs(database, left + rechecks(database, (job.run for job in markers)) + closing(markers))
