"""Keeps counters summed by period, so that signals never read millions of runs.

Adding to a sum on insert would count a resent span twice, and two servers would both subtract a row that they
replace. So a rollup is only a cache. Writers count the changes to each period, after making them. A rollup is
stamped with the count that was read before it was summed, and is valid only while that count stands. The
engine sums a stale one again: from its runs if they are few, and otherwise from its shorter periods.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal

from msgspec import Struct, msgpack

from backtrail.errors import StoreUnavailable
from backtrail.store.batching import slices
from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.codec import pack, unpack_cohort
from backtrail.store.interface import Grain, Rollup
from backtrail.store.periods import EARLIEST, GRAINS, LATEST, add_counters, ceiling, floor, sum_rollups
from backtrail.store.query import RunScope
from backtrail.trace.run_metrics import Cohort
from backtrail.trace.times import from_us, to_us

Level = Grain | Literal["minute"]

_FINER: dict[Level, Level] = {"month": "day", "day": "hour", "hour": "minute"}
_MINUTE_US = 60_000_000
_FEW_CHANGES = 5000
_PERIODS_A_QUERY, _PERIODS_A_MUTATION = 60, 1500


class RollupSums(Struct, array_like=True):
    counters: dict[bytes, dict[str, int]] = {}  # by packed cohort; replays count in none
    details: dict[str, int] = {}  # runs, replays included, by what is kept of them

    def add(self, other: "RollupSums") -> None:
        add_counters(self.details, other.details)
        for cohort, counters in other.counters.items():
            add_counters(self.counters.setdefault(cohort, {}), counters)


_unpack = msgpack.Decoder(RollupSums).decode


def note_changes(database: ClickHouseDatabase, times: Iterable[int]) -> None:
    counts: Counter[tuple[Level, int]] = Counter()
    for minute, count in Counter(time - time % _MINUTE_US for time in times).items():
        counts["minute", minute] = count
        for grain in GRAINS:
            counts[grain, to_us(floor(from_us(minute), grain))] += count
    database.insert("changes", ("level", "start", "count"), [(*period, n) for period, n in counts.items()])


def read_rollups(database: ClickHouseDatabase, scope: RunScope, grain: Grain) -> list[Rollup]:
    def read(level: Grain | None, since: int, until: int) -> Iterator[tuple[int, Cohort, dict[str, int]]]:
        found = _totals(database, level, since, until) if level else _summed(database, _by_hour(since, until))
        for start, totals in sorted(found.items()):
            for packed, counters in sorted(totals.counters.items()):
                if _is_within(cohort := unpack_cohort(packed), scope):
                    yield start, cohort, {name: count for name, count in counters.items() if count}

    return sum_rollups(scope, grain, read)


def count_runs(database: ClickHouseDatabase) -> dict[str, int]:
    """Count the runs by what is kept of them. This also updates every month's rollup."""
    counts: dict[str, int] = {}
    for totals in _totals(database, "month", to_us(EARLIEST), to_us(LATEST)).values():
        add_counters(counts, totals.details)
    return counts


def drop_stale_rollups(database: ClickHouseDatabase) -> None:
    """Remove outdated sums from the disk. Their counters may name a step whose name has been masked since."""
    stale = database.rows(
        "SELECT level, start, sum(count) AS changes FROM ("
        "SELECT level, start, count, CAST(NULL, 'Nullable(UInt64)') AS stamp FROM changes UNION ALL "
        "SELECT level, start, 0, stamp FROM rollups) GROUP BY level, start HAVING min(stamp) < changes"
    )
    each = (
        {"periods": [f"{level} {start}" for level, start, _ in some], "counts": [row[2] for row in some]}
        for some in slices(stale, _PERIODS_A_MUTATION)
    )
    outdated = "stamp < transform(concat(level, ' ', toString(start)), :periods, :counts, 0)"
    database.mutate("rollups", f"DELETE WHERE {outdated}", each)
    database.await_removal(["rollups"])


def _is_within(cohort: Cohort, scope: RunScope) -> bool:
    pairs = ((scope.agent, cohort.agent), (scope.env, cohort.env or ""), (scope.version, cohort.version))
    return all(wanted in (None, own) for wanted, own in pairs)


def _by_hour(since: int, until: int) -> list[tuple[int, int]]:
    """Split a stretch that holds no whole hour at the turn of the hour, if it crosses one."""
    turn = min(to_us(ceiling(from_us(since), "hour")), until)
    return [(start, end) for start, end in ((since, turn), (turn, until)) if start < end]


def _totals(database: ClickHouseDatabase, level: Level, since: int, until: int) -> dict[int, RollupSums]:
    within = "level = :level AND start >= :since AND start < :until"
    rows = database.rows(
        "SELECT start, sum(count), max(stamp), argMax(cached, stamp) AS totals FROM ("
        f"SELECT start, count, toUInt64(0) AS stamp, '' AS cached FROM changes WHERE {within} UNION ALL "
        f"SELECT start, 0, stamp, totals FROM rollups WHERE {within}) GROUP BY start ORDER BY start",
        level=level,
        since=since,
        until=until,
    )
    found = {start: _unpack(totals) for start, count, stamp, totals in rows if stamp >= count}
    stale = {start: count for start, count, stamp, _ in rows if stamp < count}
    for some in slices(stale, _PERIODS_A_QUERY):
        small = [start for start in some if stale[start] <= _FEW_CHANGES or level == "minute"]
        found |= _summed(database, [(start, _end(start, level)) for start in small])
        for start in set(some).difference(small):
            found[start] = RollupSums()
            for part in _totals(database, _FINER[level], start, _end(start, level)).values():
                found[start].add(part)
        with suppress(StoreUnavailable):  # a store that cannot be written must still be readable
            fresh = [(level, start, stale[start], pack(found[start])) for start in some]
            database.insert("rollups", ("level", "start", "stamp", "totals"), fresh)
    return found


def _summed(database: ClickHouseDatabase, periods: list[tuple[int, int]]) -> dict[int, RollupSums]:
    """Sum each period from its runs. The periods must be in order."""
    found = {start: RollupSums() for start, _ in periods}
    if not periods:
        return found
    within = " OR ".join(f"at >= :since{n} AND at < :until{n}" for n in range(len(periods)))
    bounds = {
        f"{side}{n}": time
        for n, period in enumerate(periods)
        for side, time in zip(("since", "until"), period, strict=True)
    }
    for start, cohort, detail, replay, count, counters in database.rows(
        "SELECT roundDown(at, :starts), cohort, detail, replay_of IS NOT NULL, count(), sumMap(tally) "
        f"FROM runs FINAL WHERE ({within}) AND state = 'run' GROUP BY ALL",
        starts=list(found),
        **bounds,
    ):
        found[start].add(RollupSums({} if replay else {cohort: counters}, {detail: count}))
    return found


def _end(start: int, level: Level) -> int:
    return start + _MINUTE_US if level == "minute" else to_us(ceiling(from_us(start + 1), level))
