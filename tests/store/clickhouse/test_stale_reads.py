"""A load balancer that sends some reads to a replica which lags, or drops an insert."""

import itertools
from datetime import timedelta

import pytest
import time_machine
from msgspec import structs

from backtrail.errors import StoreUnavailable
from backtrail.store.clickhouse import lag
from backtrail.store.interface import Batch, KnownRecord, RunPart, Sealed
from backtrail.trace.records import Feedback
from backtrail.trace.times import now
from tests.store.clickhouse.test_sharing import assert_exactly, scattered, summed_counters
from tests.store.clickhouse_backend import fresh_url
from tests.store.samples import NOON, batch_of, run_id, run_spans


@pytest.fixture
def balanced(connect, front, http_url):
    """A store behind the front, whose lagging replica has the tables and none of their rows."""
    with fresh_url() as url:
        connect(url).check()
        front.replica = url.rpartition("=")[2]
        connect().check()
        store = connect(http_url)
        store.tidy()
        yield store


def lag_on(front, reads):
    """Serve the reads with these numbers from the replica. Return a list that grows with each."""
    counter, served = itertools.count(), []

    def fault(statement):
        is_read = statement.startswith(b"SELECT") and b" FROM " in statement and b"system." not in statement
        if is_read and next(counter) in reads:
            served.append(statement)
            return "stale"
        return None

    front.fault = fault
    return served


def whole_batch(number):
    run = run_id(number)
    return Batch(
        [RunPart(run, run_spans(number), sealed=[Sealed(run, "entry", b"sealed")])],
        feedback=[Feedback(id="f", run=run, verdict="wrong", at=NOON)],
        known=[KnownRecord(run, "record", blob=b"hashes")],
    )


def a_minute_later(connect):
    with time_machine.travel(now() + timedelta(minutes=2)):
        connect().tidy()


def test_a_run_is_listed_when_its_write_returns_whichever_reads_were_stale(balanced, front, store):
    for step in itertools.count():
        served = lag_on(front, range(step, step + 3))
        balanced.write(whole_batch(step))
        assert store.run(run_id(step)).summary.failed
        if not served:
            break
    assert step > 4 and (summed_counters(store)["runs"], summed_counters(store)["wrong"]) == (
        step + 1,
        step + 1,
    )


def test_a_later_part_of_a_run_is_counted_whichever_reads_were_stale(balanced, front, store):
    runs = []
    for step in itertools.count():
        root, *children = spans = scattered(step)
        store.write(batch_of(children))
        served = lag_on(front, range(step, step + 3))
        balanced.write(batch_of([root]))
        runs.append(spans)
        if not served:
            break
    assert step > 4
    assert_exactly(store, runs)


def test_a_run_is_erased_whichever_read_was_stale(balanced, front, store):
    balanced.database.await_removal = lambda tables: None  # a server takes seconds to delete old parts
    for step in itertools.count():
        store.write(whole_batch(step))
        served = lag_on(front, [step])
        balanced.eraser.drop_detail([run_id(step)], "forgotten")
        balanced.eraser.compact()
        assert store.database.rows("SELECT run FROM chunks UNION ALL SELECT run FROM vault") == []
        assert (store.run(run_id(step)).detail, store.run(run_id(step)).summary.turns) == ("forgotten", 1)
        if not served:
            break
    assert step > 6


def test_a_write_that_never_sees_its_rows_fails_and_is_finished_later(
    balanced, front, connect, store, monkeypatch
):
    monkeypatch.setattr(lag, "_WAIT_S", 0.05)
    front.fault = lambda statement: b"FROM facts" in statement and "stale"
    with pytest.raises(StoreUnavailable, match="cannot be read back"):
        balanced.write(batch_of(run_spans(1)))
    a_minute_later(connect)
    assert_exactly(store, [run_spans(1)])


@pytest.mark.parametrize("table", ["chunks", "facts", "vault", "known", "feedback"])
def test_an_insert_that_was_acknowledged_and_dropped_fails_the_write(
    connect, front, http_url, store, monkeypatch, table
):
    monkeypatch.setattr(lag, "_WAIT_S", 0.05)
    store.check()
    behind_proxy, run = connect(http_url), run_id(1)
    front.fault = lambda statement: statement.startswith(f"INSERT INTO {table} ".encode()) and "drop"
    with pytest.raises(StoreUnavailable, match="do not count as stored"):
        behind_proxy.write(whole_batch(1))
    front.fault = lambda statement: None
    behind_proxy.write(whole_batch(1))
    held = (store.spans(run), store.sealed(run), store.known.records([run]), store.feedback(run))
    assert (list(map(len, held)), summed_counters(store)["wrong"]) == ([3, 1, 1, 1], 1)


def test_a_write_that_missed_another_servers_rows_is_put_right_a_minute_later(
    balanced, front, connect, store
):
    spans = scattered(1)
    late = structs.replace(spans[2], id="f" * 16, order=3)
    store.write(batch_of(spans))

    def fault(statement):
        """The replica has what this write inserts, and lacks the spans that came before."""
        if statement.startswith(b"SELECT"):
            copy = "INSERT INTO {0}.{1} SELECT * FROM {1} WHERE time != :start"
            for table in ("facts", "chunks"):
                store.database.rows(copy.format(front.replica, table), start=start)
            return "stale"
        return None

    [(start,)] = store.database.rows("SELECT max(time) FROM chunks")
    front.fault = fault
    balanced.write(batch_of([late]))
    assert store.run(run_id(1)).summary.tool_calls == 1
    a_minute_later(connect)
    assert_exactly(store, [[*spans, late]])
    assert store.database.rows("SELECT sum(open) FROM chores WHERE job = 'recheck'") == [(0,)]


def test_a_rollup_summed_from_a_stale_read_is_put_right_a_minute_later(balanced, front, connect, store):
    balanced.write(batch_of(run_spans(1)))
    front.fault = lambda statement: b"sumMap" in statement and "stale"
    assert summed_counters(balanced)["runs"] == 0
    a_minute_later(connect)
    assert summed_counters(store)["runs"] == 1
