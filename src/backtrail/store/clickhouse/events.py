"""Keeps an append-only log of events for each run, in the table `facts`.

A run's row is computed from its events, and its revision is their number. So any server may compute the row
at any time, and if several race, the one that saw the most events wins.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple, cast

from backtrail.store.clickhouse.database import ClickHouseDatabase
from backtrail.store.clickhouse.lag import read_own, read_until
from backtrail.store.interface import Detail
from backtrail.trace.times import now, to_us

Kind = Literal[
    "spans",  # a chunk arrived: `key` names it, and `size` counts its spans
    "place",  # a row may be, or have been, filed at this `time`
    "silent",  # no more spans are expected after the first `key` arrivals
    "pin",
    "unpin",
    "values",  # the whole values were dropped
    "frozen",  # the detail was dropped: `key` says why
    "scrub",  # the field that `key` names was erased from the summary
    "gone",
    "touch",  # something outside this table changed, such as feedback
]


class RunEvent(NamedTuple):
    run: str
    kind: Kind
    time: int
    key: str = ""
    size: int = 0


class RunEvents:
    """One run's event log, as read at one moment."""

    def __init__(self, run: str, events: Iterable[RunEvent] = ()) -> None:
        known = sorted(set(events), key=lambda event: (event.time, event))
        self.run = run
        self.revision = len(known)
        self.places = {event.time for event in known if event.kind == "place"}
        self.arrivals = [event for event in known if event.kind == "spans"]
        self._marks = [event for event in known if event.kind not in ("place", "spans")]
        self._clock = max((event.time for event in self.arrivals + self._marks), default=0)

    @property
    def stored_at(self) -> int:
        return self.arrivals[0].time

    @property
    def seen_at(self) -> int:
        return self.arrivals[-1].time

    @property
    def received(self) -> int:
        """The number of spans received, repeats included."""
        return sum(event.size for event in self.arrivals)

    @property
    def gone(self) -> bool:
        return bool(self.keys("gone"))

    @property
    def detail(self) -> Detail:
        return cast(Detail, next(iter(self.keys("frozen")), "expired" if self.gone else "kept"))

    @property
    def vault(self) -> bool:
        return self.detail == "kept" and not self.keys("values")

    @property
    def pinned(self) -> bool:
        return [event.kind for event in self._marks if event.kind in ("pin", "unpin", "frozen")][-1:] == [
            "pin"
        ]

    @property
    def silent(self) -> bool:
        return self.detail != "kept" or str(len(self.arrivals)) in self.keys("silent")

    def keys(self, kind: Kind) -> list[str]:
        return [event.key for event in self._marks if event.kind == kind]

    def next(self, kind: Kind, key: str = "", size: int = 0, time: int | None = None) -> RunEvent:
        """Return an event that sorts after all known ones, even if this host's clock is behind another's."""
        self._clock = max(self._clock + 1, time or to_us(now()))
        return RunEvent(self.run, kind, self._clock, key, size)

    def touch(self) -> RunEvent:
        return self.next("touch", os.urandom(4).hex())


def read_many_events(
    database: ClickHouseDatabase, runs: Iterable[str], written: Collection[RunEvent] = ()
) -> dict[str, RunEvents]:
    """Return each run's log, from a read that holds the events just `written`. An unknown run's is empty."""
    wanted = dict.fromkeys(runs)
    sql = f"SELECT {', '.join(RunEvent._fields)} FROM facts WHERE run IN :ids"
    ids = wanted.keys() | {event.run for event in written}
    events = defaultdict(list)
    for event in read_own(
        database, lambda: {RunEvent(*row) for row in database.rows_among(sql, ids)}, set(written).issubset
    ):
        events[event.run].append(event)
    return {run: RunEvents(run, events[run]) for run in wanted}


def read_listed_events(database: ClickHouseDatabase, runs: Collection[str]) -> list[RunEvents]:
    """Return the logs of runs that were listed as stored, without those that have been deleted since."""
    logs = read_until(
        database,
        lambda: read_many_events(database, runs).values(),
        lambda found: all(log.arrivals for log in found),
    )
    return [log for log in logs if log.arrivals]


def read_events(database: ClickHouseDatabase, run: str) -> RunEvents:
    return read_many_events(database, [run])[run]


def add_events(database: ClickHouseDatabase, events: Iterable[RunEvent]) -> None:
    database.insert("facts", RunEvent._fields, events)
