"""Reads `problem_runs`, which the schema's triggers keep in step with the runs."""

from collections.abc import Callable, Sequence
from typing import Any

from backtrail.store.interface import StoredRun
from backtrail.store.problems import SqlProblemIndex, within
from backtrail.store.query import RunScope
from backtrail.store.sql import STORED_RUN, stored_run
from backtrail.store.sqlite.database import SQLiteDatabase


class SQLiteProblems(SqlProblemIndex):
    source = "problem_runs"

    def __init__(self, database: SQLiteDatabase, refresh: Callable[[], None]) -> None:
        self._database, self._refresh = database, refresh

    def _rows(self, sql: str, values: dict[str, Any]) -> Sequence[Any]:
        self._refresh()
        with self._database.read() as connection:
            return connection.execute(sql, values).fetchall()

    def examples(
        self, scope: RunScope, problems: Sequence[str], most: int, *, oldest: bool = False
    ) -> dict[str, list[StoredRun]]:
        (where, values), way = within(scope), "ASC" if oldest else "DESC"
        sql = (
            f"SELECT {STORED_RUN} FROM runs WHERE id IN (SELECT run FROM problem_runs "
            f"WHERE problem = :problem AND {where} ORDER BY at {way}, run {way} LIMIT {most}) "
            f"ORDER BY at {way}, id {way}"
        )
        with self._database.read() as connection:
            return {
                problem: [stored_run(*row) for row in connection.execute(sql, values | {"problem": problem})]
                for problem in problems
            }
