"""Automatic retention under clocks that jump, on hosts that sleep, reboot and come and go."""

import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest
import time_machine
from hypothesis import given, settings
from hypothesis import strategies as st

from backtrail.audit.chain import verify
from backtrail.audit.entries import AuditQuery, Entry
from backtrail.retention.policy import prune, prune_when_due
from backtrail.settings import Retention
from backtrail.store import clock
from backtrail.store.sqlite.store import SQLiteStore
from backtrail.trace.times import now, to_us
from tests.diagnosis.made import run, stored, tool

MONDAY = datetime(2026, 9, 21, 9, tzinfo=UTC)
JUMPS = [-3650, -30, -3, 3, 30, 3650]


class Host:
    """A host whose real time, uptime and wall clock a test moves separately."""

    def __init__(self, folder, retention=None):
        self.retention = retention or Retention()
        self.store = SQLiteStore(folder, self.retention)
        self.real, self.booted, self.error = MONDAY, MONDAY, timedelta(0)
        self._patches = [
            mock.patch.object(clock, "uptime", lambda: (self.real - self.booted).total_seconds()),
            mock.patch.object(clock, "process_table", lambda: self.booted.isoformat()),
        ]
        for patch in self._patches:
            patch.start()

    def _wall(self):
        return time_machine.travel(self.real + self.error, tick=False)

    def write(self):
        with self._wall():
            (run_id,) = stored(self.store, run(tool("pay", fields={"effect": "write"})))
            at = to_us(now())
            self.store.audit.append(
                [Entry(id=run_id, kind="intent", run=run_id, at_us=at, entered_us=at, facts="")]
            )
        return run_id

    def after(self, off=False, **span):
        """Let time pass, switched on or off, and then prune."""
        self.real += timedelta(**span)
        self.booted = self.real if off else self.booted
        with self._wall():
            prune(self.store, self.retention)

    def left(self, run_id):
        found = self.store.run(run_id)
        parts = {
            "audit": self.store.audit.find(AuditQuery(runs=[run_id])),
            "summary": found,
            "spans": self.store.spans(run_id),
            "vault": found and found.vault,
        }
        return " ".join(name for name, part in parts.items() if part)

    def close(self):
        self.store.close()
        for patch in self._patches:
            patch.stop()


ALL = "audit summary spans vault"


@pytest.fixture
def host(data_dir):
    with closing(Host(data_dir)) as opened:
        yield opened


@pytest.mark.parametrize("days", JUMPS)
@pytest.mark.parametrize("off", [False, True])
def test_a_jump_deletes_nothing_and_ageing_goes_on(host, days, off):
    before = host.write()
    host.error = timedelta(days=days)
    host.after(off, minutes=1)
    during = host.write()
    host.after(hours=20)
    host.error = timedelta(0)
    host.after(hours=20)
    assert host.left(before) == host.left(during) == ALL
    host.after(days=6)
    assert host.left(before) == host.left(during) == "audit summary spans"
    host.after(days=12)
    assert host.left(before) == host.left(during) == "audit summary"
    host.after(days=410)
    host.after(days=410)
    assert host.left(before) == "audit"
    host.after(days=1100)
    assert host.left(before) == ""
    assert host.left(during) == ("summary" if days == 3650 else "")  # a summary waits for its own date
    assert verify(host.store.audit).ok


@pytest.mark.parametrize("days", JUMPS)
def test_a_store_that_began_under_a_wrong_clock(host, days):
    host.error = timedelta(days=days)
    first = host.write()
    host.error = timedelta(0)
    host.after(minutes=1)
    second = host.write()
    host.after(hours=47)
    assert host.left(first) == host.left(second) == ALL
    host.after(days=16)
    assert host.left(first) == host.left(second) == "audit summary"


def test_a_store_with_no_record_of_its_clock_is_safe_from_a_jump(host):
    with mock.patch.object(clock.StoreClock, "before_write"):
        old = host.write()
    host.error = timedelta(days=3650)
    host.after(minutes=1)
    assert host.left(old) == ALL
    host.after(days=15)
    assert host.left(old) == "audit summary"


def test_a_host_that_was_off_for_a_month_catches_up(host):
    old = host.write()
    host.after(off=True, days=28)
    new = host.write()
    assert host.left(old) == ALL
    host.after(hours=49)
    assert host.left(old) == host.left(new) == "audit summary spans"
    host.after(days=12)
    assert host.left(old) == host.left(new) == "audit summary"


def test_a_daily_job_in_a_new_container_ages_its_store(host):
    first = host.write()
    for expected in (ALL, "audit summary spans"):
        host.after(off=True, hours=24, minutes=5)
        assert host.left(first) == expected


def test_processes_share_one_schedule(data_dir):
    with closing(Host(data_dir, Retention(vault_hours=1))) as host:
        run_id = host.write()
        for minutes, vault in ((50, True), (70, True), (81, False)):
            host.real = MONDAY + timedelta(minutes=minutes)
            with time_machine.travel(host.real):
                prune_when_due(host.store, host.retention)
            assert host.store.run(run_id).vault == vault


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([0, 0, 0.01, -0.5, 1, *JUMPS]), st.integers(0, 3000)), max_size=8))
def test_nothing_goes_before_its_time_whatever_the_clock_does(steps):
    with tempfile.TemporaryDirectory() as folder, closing(Host(Path(folder))) as host:
        written = {}
        for days, minutes in steps:
            host.error = timedelta(days=days)
            written[host.write()] = host.real
            host.after(minutes=minutes)
            for run_id, at in written.items():
                assert host.left(run_id).startswith(
                    "audit summary" + " spans" * (host.real - at <= timedelta(14))
                )
                assert host.left(run_id) == ALL or host.real - at >= timedelta(hours=48)
