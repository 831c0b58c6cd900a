"""Implements `ProblemIndex` for both stores, each of which can list a row for each problem of each run."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from msgspec import structs

from backtrail.store.interface import ProblemTotals, StoredRun
from backtrail.store.query import RunQuery, RunScope
from backtrail.store.sql import Condition, run_condition
from backtrail.trace.times import from_us

_DAY_US = 86_400_000_000


class SqlProblemIndex(ABC):
    source: str  # SQL for the rows: problem, at, run, affected, agent, env and version

    @abstractmethod
    def _rows(self, sql: str, values: dict[str, Any]) -> Sequence[Any]:
        """Bring the runs' summaries up to date, and run a query."""

    def totals(self, scope: RunScope) -> list[ProblemTotals]:
        where, values = within(scope)
        rows = self._rows(
            "SELECT problem, count(*), count(DISTINCT affected), min(at), max(at) "
            f"FROM {self.source} WHERE {where} GROUP BY problem ORDER BY problem",
            values,
        )
        return [
            ProblemTotals(problem, runs, users, from_us(first), from_us(last))
            for problem, runs, users, first, last in rows
        ]

    def by_day(self, scope: RunScope) -> dict[str, dict[datetime, int]]:
        where, values = within(scope)
        days: defaultdict[str, dict[datetime, int]] = defaultdict(dict)
        for problem, day, runs in self._rows(
            f"SELECT problem, at - at % {_DAY_US} AS day, count(*) "
            f"FROM {self.source} WHERE {where} GROUP BY problem, day",
            values,
        ):
            days[problem][from_us(day)] = runs
        return dict(days)

    @abstractmethod
    def examples(
        self, scope: RunScope, problems: Sequence[str], most: int, *, oldest: bool = False
    ) -> dict[str, list[StoredRun]]: ...


def within(scope: RunScope) -> Condition:
    return run_condition(RunQuery(**structs.asdict(scope), replays=True), "run", {})
