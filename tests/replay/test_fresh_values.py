"""Which times and ids in a call's arguments may differ from the recorded ones."""

import secrets
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from backtrail.replay.fresh_values import made, repeats, watch_random_ids, without_times_and_ids
from backtrail.replay.recording import FreshValues, Recording

CONSTANT, OTHER = uuid.uuid4(), uuid.uuid4()


@pytest.fixture
def fits(monkeypatch):
    monkeypatch.setattr(uuid, "uuid4", uuid.uuid4)
    monkeypatch.setattr(secrets, "token_hex", secrets.token_hex)
    watch_random_ids()
    start = datetime.now(UTC) - timedelta(seconds=5)

    def check(new, recorded, given="", pairs=None, form='"{}"'):
        recording = Recording(run="1", agent="a", started_at=start, input=str(given).encode())
        fresh = FreshValues(made.ids, set() if pairs is None else pairs)
        return repeats(form.format(new).encode(), form.format(recorded).encode(), recording, fresh)

    return check


def test_only_an_id_that_both_runs_made_may_differ(fits):
    assert fits(uuid.uuid4(), CONSTANT) and fits(uuid.uuid4().hex, CONSTANT.hex)
    assert not fits(OTHER, CONSTANT)
    assert not fits(uuid.uuid4(), CONSTANT, given=CONSTANT)
    assert fits(f"T-{uuid.uuid4().hex[:8].upper()}", "T-0A1B2C3D") and fits(secrets.token_hex(4), "0a1b2c3d")
    assert not fits("123456", "654321") and not fits(uuid.uuid4().hex[:8], CONSTANT.hex)


def test_a_recorded_id_stands_for_one_fresh_id(fits):
    one, two = uuid.uuid4(), uuid.uuid4()
    assert fits(f"{one} {one.hex} {two}", f"{CONSTANT} {CONSTANT.hex} {OTHER}")
    assert not fits(f"{one} {two.hex}", f"{CONSTANT} {CONSTANT.hex}")
    assert not fits(f"{one} {one}", f"{CONSTANT} {OTHER}")


def test_an_id_keeps_its_partner_from_call_to_call_unless_that_call_did_not_fit(fits):
    one, two, pairs = uuid.uuid4(), uuid.uuid4(), set()
    assert not fits(f"charge {one}", f"refund {OTHER}", pairs=pairs)
    assert fits(f"charge {one}", f"charge {CONSTANT}", pairs=pairs)
    assert not fits(f"retry {two}", f"retry {CONSTANT}", pairs=pairs)
    assert fits(f"retry {one}", f"retry {CONSTANT}", pairs=pairs)


def test_only_the_current_time_may_differ(fits):
    now = datetime.now(UTC)
    soon, tomorrow = now + timedelta(seconds=30), now + timedelta(days=1)
    assert fits(now.isoformat(), soon.isoformat()) and fits(datetime.now(), soon)
    assert not (fits(now, tomorrow) or fits(soon, now) or fits(now, soon, given=soon))
    for form in ("%H:%M:%S", "%Y-%m-%d %H:%M", "%Y%m%d-%H%M%S", "%Y%m%d%H%M%S"):
        assert fits(f"{now:{form}}", f"{now + timedelta(minutes=2):{form}}")
        assert not fits(f"{now:{form}}", f"{now + timedelta(hours=2):{form}}")
    assert fits(now.timestamp(), soon.timestamp()) and not fits(now.timestamp(), tomorrow.timestamp())
    assert not fits("2026-13-41T00:00:00", now)


def test_a_changed_constant_or_a_key_that_has_become_random_is_a_difference(fits):
    assert not fits(uuid.uuid4(), uuid.uuid5(CONSTANT, "order 7"))
    assert not fits("0x1a2b3c4d5e", "0x1a2b3c4d5f")
    assert fits("<Cart object at 0x7f1a2b3c4d50>", "<Cart object at 0x7f1a2b3c4e60>")


@pytest.mark.parametrize("text", ["09:30", "2026-09-20 14:00", "250000", "facade", "20260920"])
def test_what_a_document_says_is_not_taken_for_a_time_or_an_id(text):
    stamped = f"{text},{uuid.uuid4()},2026-09-20T14:00:01.5Z"
    assert without_times_and_ids(stamped.encode()) == f"{text},,".encode()


@pytest.mark.parametrize("credential", ["<secret:any>", "<secret:12ab34cd56>", "Tr0ub4dor", "0a1b2c3d" * 4])
def test_an_id_may_differ_beside_a_credential(fits, credential):
    recorded = f'try <secret:0000000000>","id":"{CONSTANT}'
    assert fits(f'try {credential}","id":"{uuid.uuid4()}', recorded, form='{{"text":"{}"}}')
    assert not fits(f'try {credential}","id":"{OTHER}', recorded, form='{{"text":"{}"}}')
