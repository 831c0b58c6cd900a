"""Measures how long ago something was stored, without trusting the wall clock.

A store keeps a time of its own, "store time", which advances with the uptime of the hosts that use it.
Setting a clock changes no uptime. Each writer records by how much its wall clock differs from store time, so
any time that it stamped can be converted back, however wrong its clock was.
"""

import math
import sys
import time
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, msgpack

from backtrail.store.interface import Store
from backtrail.store.liveness import process_table
from backtrail.store.query import RunQuery
from backtrail.trace.times import EPOCH, now

T = TypeVar("T")

# No uptime spans a reboot or a move to another host. The wall clock is believed for a gap up to this long,
# so that a daily job in a new container ages its store. A longer gap does not count.
LONGEST_BELIEVED_GAP_S = 26 * 3600
_RECORD_EVERY_S = 600
_TOLERANCE_S = 5
_COVERED_AFTER_S = _RECORD_EVERY_S + 120  # a write may follow the last record by this much
_IDLE_HOST_S = 7 * 86400
_HOSTS, _CLOCKS = "clock_hosts", "clock_offsets"


class _Host(Struct, array_like=True):
    """One boot of a host or container, when it was last seen."""

    uptime: float
    store_time: float


class _WallClock(Struct, array_like=True):
    """A wall clock that was `offset` seconds ahead of store time, and when it was first and last seen."""

    offset: float
    first: float
    last: float


def uptime() -> float:
    """Return the seconds since boot, sleep included, from a source that tools for faking time leave alone."""
    if sys.platform == "linux":
        return float(Path("/proc/uptime").read_text().split()[0])
    if sys.platform == "darwin":
        return time.clock_gettime(time.CLOCK_MONOTONIC)
    return time.monotonic()


class Ages:
    """Converts stored times to ages, as of one moment. Where two readings are possible, the younger holds."""

    def __init__(self, store_time: float, clocks: list[_WallClock]) -> None:
        self.store_time, self._clocks = store_time, clocks
        self._offset_in_minute = cache(self._offset_in)

    def of(self, stamp: datetime) -> timedelta:
        wall = stamp.timestamp()
        offset = self._offset_in_minute(int(wall // 60))
        # A time that no recorded clock gave counts as stored when the newest clock appeared.
        stored = max(clock.first for clock in self._clocks) if offset is None else wall - offset
        return timedelta(seconds=self.store_time - stored if math.isfinite(stored) else 0)

    def any_older_before(self, age_s: float) -> datetime:
        """Return a time such that whatever is older than this age is stamped before it."""
        then = self.store_time - age_s
        return _as_time(then + max(clock.offset for clock in self._clocks))

    def all_older_before(self, age_s: float) -> datetime:
        """Return a time such that whatever is stamped before it is older than this age."""
        then = self.store_time - age_s
        since = (clock for clock in self._clocks if clock.last + _COVERED_AFTER_S > then)
        return _as_time(min(max(clock.first - 60, then) + clock.offset for clock in since))

    def _offset_in(self, minute: int) -> float | None:
        covering = (
            clock.offset
            for clock in self._clocks
            if clock.first - 120 <= minute * 60 - clock.offset <= clock.last + _COVERED_AFTER_S
        )
        return min(covering, default=None)


class StoreClock:
    """Keeps a store's own time, in that store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._recorded = (-math.inf, 0.0)  # the uptime and the wall time of this process's last record

    def before_write(self) -> None:
        """Record the wall clock if it has jumped, or if the last record is getting old."""
        passed = uptime() - self._recorded[0]
        drift = now().timestamp() - self._recorded[1] - passed
        if not 0 <= passed < _RECORD_EVERY_S or abs(drift) > _TOLERANCE_S:
            self.ages()

    def ages(self) -> Ages:
        """Record the present moment, and return the ages as of it."""
        hosts, clocks = self._read(_HOSTS, _Host), self._read(_CLOCKS, _WallClock)
        up, wall = uptime(), now().timestamp()
        if not clocks:
            clocks["first"] = self._first_clock(wall)
            self._store.kv_put(_CLOCKS, "first", msgpack.encode(clocks["first"]))
        host = hosts.get(process_table())
        if host and up >= host.uptime:
            store_time = host.store_time + up - host.uptime
        else:
            store_time = _after_gap(wall, list(clocks.values()))
        offset = wall - store_time
        alike = (key for key, clock in clocks.items() if abs(clock.offset - offset) <= _TOLERANCE_S)
        key = next(alike, f"{offset:.0f}")
        clock = clocks.setdefault(key, _WallClock(offset, store_time, store_time))
        clock.first, clock.last = min(clock.first, store_time), max(clock.last, store_time)
        self._store.kv_put(_CLOCKS, key, msgpack.encode(clock))
        self._store.kv_put(_HOSTS, process_table(), msgpack.encode(_Host(up, store_time)))
        for name, other in hosts.items():
            if name != process_table() and other.store_time < store_time - _IDLE_HOST_S:
                self._store.kv_put(_HOSTS, name, None)
        self._recorded = (up, wall)
        return Ages(store_time, list(clocks.values()))

    def _first_clock(self, wall: float) -> _WallClock:
        """Start store time at the newest run, so that a wrong clock cannot age what is already stored."""
        newest = [run.stored_at.timestamp() for run in self._store.runs(RunQuery(limit=1))]
        return _WallClock(0, -math.inf, min([wall, *newest]))

    def _read(self, namespace: str, kind: type[T]) -> dict[str, T]:
        return {key: msgpack.decode(item, type=kind) for key, item in self._store.kv_items(namespace).items()}


def _after_gap(wall: float, clocks: list[_WallClock]) -> float:
    """Return the store time for a host that has just booted, or is new to this store."""
    last_seen = max(clock.last for clock in clocks)
    readings = (wall - clock.offset for clock in clocks)
    return min((at for at in readings if 0 <= at - last_seen <= LONGEST_BELIEVED_GAP_S), default=last_seen)


def _as_time(seconds: float) -> datetime:
    return EPOCH + timedelta(seconds=max(seconds, 0))
