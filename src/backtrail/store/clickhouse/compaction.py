"""Removes dropped data from the disk.

A lightweight DELETE only hides rows, and the engine decides when to merge or apply a TTL. So mutations
rewrite the parts, and we wait until the old parts are gone.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from backtrail.store.batching import slices
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.events import RunEvents, read_many_events
from backtrail.store.clickhouse.jobs import Job, change_jobs, closing, open_jobs
from backtrail.store.clickhouse.lag import read_until
from backtrail.store.clickhouse.vault import with_bases

SWEEP_JOBS = ("values", "spans", "feedback", "rows", "run")
_ERASED_FROM = ("vault", "chunks", "feedback", "runs")


def sweep(database: ClickHouseDatabase, own: Iterable[Job] = ()) -> None:
    """Run the open sweep jobs, and those that the caller has just opened, which a read may not hold yet."""
    jobs = dict.fromkeys(own, 1) | open_jobs(database, "job IN :kinds", kinds=list(SWEEP_JOBS))
    by_place = [job for job, times in jobs.items() if times > 0 and job.job in ("rows", "run")]
    logs = read_until(
        database,
        lambda: read_many_events(database, (job.run for job in jobs)),
        lambda found: all(found[job.run].revision >= job.number for job in by_place),
    )
    due: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for job, times in jobs.items():
        if times > 0 and not _was_stored_anew(logs[job.run], job):
            due[job.job][job.run] = max(job.number, due[job.job].get(job.run, 0))
    still_needed = _sweep_vault(database, due["values"])
    _delete(database, "chunks", due["spans"])
    _delete(database, "feedback", due["feedback"])
    _sweep_rows(database, due["rows"], due["run"], logs)
    merge_versions(database, "feedback", "run, id")
    done = {c: times for c, times in jobs.items() if c.job != "values" or c.run not in still_needed}
    change_jobs(database, closing(done))
    database.await_removal(_ERASED_FROM)


def merge_versions(database: ClickHouseDatabase, table: str, key: str) -> None:
    """Drop the rows that newer ones have replaced, if there are any."""
    if database.rows(f"SELECT 1 FROM {table} GROUP BY {key} HAVING count() > 1 LIMIT 1"):
        database.run_locally("OPTIMIZE TABLE", table, "FINAL")


def _was_stored_anew(log: RunEvents, job: Job) -> bool:
    """Return whether a deleted run's id has been stored again, as happens when an old file is imported."""
    return bool(log.arrivals) and log.stored_at > job.time


def _sweep_vault(database: ClickHouseDatabase, runs: Mapping[str, int]) -> set[str]:
    """Delete the runs' vault entries. Return the runs with entries that a stored history still builds on."""
    if not runs:
        return set()
    borrowing = database.rows_among(
        "SELECT run, base_run, base_id FROM vault WHERE base_run != run AND base_run IN :ids", runs
    )
    needed = with_bases(database, {(base, entry) for run, base, entry in borrowing if run not in runs})
    held = {tuple(row) for row in database.rows_among("SELECT run, id FROM vault WHERE run IN :ids", runs)}
    still_needed = {run for run, _ in held & needed}
    _delete(database, "vault", runs.keys() - still_needed)
    loose = slices(name for name in held - needed if name[0] in still_needed)
    each = ({"runs": [run for run, _ in some], "ids": [entry for _, entry in some]} for some in loose)
    database.mutate("vault", "DELETE WHERE has(arrayZip(:runs, :ids), (run, id))", each)
    return still_needed


def _sweep_rows(
    database: ClickHouseDatabase,
    replaced: Mapping[str, int],
    gone: Mapping[str, int],
    logs: Mapping[str, RunEvents],
) -> None:
    """Delete old rows first, then the void rows that hide them, and last the events that locate them."""

    def named(runs: list[str]) -> dict[str, object]:
        places = [place for run in runs for place in logs[run].places] or [0]
        return {"runs": runs, "first": min(places), "last": max(places)}

    def by_time(runs: Iterable[str]) -> Iterator[list[str]]:
        return slices(sorted(runs, key=lambda run: min(logs[run].places, default=0)))

    theirs = "DELETE WHERE at >= :first AND at <= :last AND run IN :runs"
    each = (named(some) | {"revisions": [replaced[run] for run in some]} for some in by_time(replaced))
    database.mutate("runs", f"{theirs} AND revision < transform(run, :runs, :revisions, 0)", each)
    database.mutate("runs", theirs, map(named, by_time(gone)))
    for some in slices(gone):  # events hold no personal data, so hiding them is enough
        database.run_locally("DELETE FROM", "facts", "WHERE run IN :runs", runs=some)


def _delete(database: ClickHouseDatabase, table: str, runs: Iterable[str]) -> None:
    database.mutate(table, "DELETE WHERE run IN :runs", ({"runs": some} for some in slices(runs)))
