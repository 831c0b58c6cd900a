"""Reads the runs of each problem from the `problems` column of `runs`."""

from collections.abc import Callable, Sequence
from typing import Any

from backtrail.store.batching import slices
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.rows import as_columns
from backtrail.store.interface import StoredRun
from backtrail.store.problems import SqlProblemIndex, within
from backtrail.store.query import RunScope
from backtrail.store.sql import STORED_RUN, stored_run


class ClickHouseProblems(SqlProblemIndex):
    source = (
        "(SELECT arrayJoin(JSONExtract(problems, 'Array(String)')) AS problem, "
        "at, run, affected, agent, env, version FROM runs FINAL WHERE state = 'run' AND problems != '')"
    )

    def __init__(self, database: ClickHouseDatabase, refresh: Callable[[], None]) -> None:
        self._database, self._refresh = database, refresh

    def _rows(self, sql: str, values: dict[str, Any]) -> Sequence[Any]:
        self._refresh()
        return self._database.rows(sql, **values)

    def examples(
        self, scope: RunScope, problems: Sequence[str], most: int, *, oldest: bool = False
    ) -> dict[str, list[StoredRun]]:
        """Find the runs' places first, so that no other run's summary is read."""
        (where, values), way = within(scope), "ASC" if oldest else "DESC"
        places = self._database.rows_among(
            f"SELECT problem, at, run FROM {self.source} WHERE problem IN :ids AND {where} "
            f"ORDER BY at {way}, run {way} LIMIT {most} BY problem",
            problems,
            **values,
        )
        sql = f"SELECT run, {STORED_RUN} FROM runs FINAL WHERE at IN :times AND run IN :ids AND state = 'run'"
        runs = {
            run: stored_run(*row)
            for some in slices(row[1:] for row in places)
            for run, *row in self._database.rows(sql, **as_columns(some))
        }
        found: dict[str, list[StoredRun]] = {problem: [] for problem in problems}
        for problem, _, run in places:
            found[problem] += [runs[run]] if run in runs else []
        return found
