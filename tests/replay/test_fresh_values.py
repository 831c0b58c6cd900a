"""Which times and ids in a call's arguments may differ from the recorded ones."""

import uuid
from datetime import UTC, datetime, timedelta

import pytest

from backtrail.replay.fresh_values import as_recorded, watch_random_ids
from backtrail.replay.recording import Recording

CONSTANT, OTHER = uuid.uuid4(), uuid.uuid4()


@pytest.fixture
def fits(monkeypatch):
    monkeypatch.setattr(uuid, "uuid4", uuid.uuid4)
    watch_random_ids()
    start = datetime.now(UTC) - timedelta(seconds=5)

    def check(new, recorded, given=""):
        recording = Recording(run="1", agent="a", started_at=start, input=str(given).encode())
        old = f'"{recorded}"'.encode()
        return as_recorded(f'"{new}"'.encode(), old, recording, 0) == old

    return check


def test_only_an_id_that_both_runs_made_may_differ(fits):
    assert fits(uuid.uuid4(), CONSTANT) and fits(uuid.uuid4().hex, CONSTANT.hex)
    assert not fits(OTHER, CONSTANT)
    assert not fits(uuid.uuid4(), CONSTANT, given=CONSTANT)


def test_only_the_current_time_may_differ(fits):
    now = datetime.now(UTC)
    soon, tomorrow = now + timedelta(seconds=30), now + timedelta(days=1)
    assert fits(now.isoformat(), soon.isoformat()) and fits(datetime.now(), soon)
    assert not (fits(now, tomorrow) or fits(soon, now) or fits(now, soon, given=soon))
    assert not fits("2026-13-41T00:00:00", now)
