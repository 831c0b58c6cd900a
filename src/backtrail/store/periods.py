"""Hours, days and months, by which tallies are summed."""

from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta

from backtrail.store.interface import Grain

GRAINS: tuple[Grain, ...] = ("hour", "day", "month")


def floor(time: datetime, grain: Grain) -> datetime:
    day = 1 if grain == "month" else time.day
    return datetime(time.year, time.month, day, time.hour if grain == "hour" else 0, tzinfo=time.tzinfo)


def period_end(time: datetime, grain: Grain) -> datetime:
    """Return the end of the period that holds this time."""
    longest = {"hour": timedelta(hours=1), "day": timedelta(days=1), "month": timedelta(days=31)}[grain]
    return floor(floor(time, grain) + longest, grain)


def ceiling(time: datetime, grain: Grain) -> datetime:
    return time if floor(time, grain) == time else period_end(time, grain)


def cover(
    since: datetime, until: datetime, grain: Grain | None
) -> Iterator[tuple[Grain | None, datetime, datetime]]:
    """Splits a range into stretches of whole periods up to `grain`. None marks a part of an hour."""
    if since >= until:
        return
    if grain is None:
        yield None, since, until
        return
    finer = (None, *GRAINS)[GRAINS.index(grain)]
    first, last = ceiling(since, grain), floor(until, grain)
    if first >= last:
        yield from cover(since, until, finer)
        return
    yield from cover(since, first, finer)
    yield grain, first, last
    yield from cover(last, until, finer)


def add_counters(total: dict[str, int], tally: Mapping[str, int], sign: int = 1) -> None:
    known = total.get
    for key, count in tally.items():
        total[key] = known(key, 0) + sign * count
