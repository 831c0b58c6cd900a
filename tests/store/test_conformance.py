"""What every store must do with traces."""

import random
from collections import Counter
from datetime import timedelta

import pytest
import time_machine
from msgspec import structs

from backtrail.store.interface import Batch, RunPart, Sealed
from backtrail.store.liveness import this_process
from backtrail.store.periods import floor
from backtrail.store.query import RunQuery, RunScope
from backtrail.trace.counters import Signal
from backtrail.trace.records import Assessment, Feedback
from backtrail.trace.run_metrics import run_metrics
from backtrail.trace.times import now
from tests.store.samples import NOON, batch_of, run_id, run_spans, span


def numbers(store, **conditions):
    return [int(run.summary.id[:8], 16) for run in store.runs(RunQuery(**conditions))]


def total(store, name, **scope):
    return sum(cell.counters.get(name, 0) for cell in store.rollups(RunScope(**scope), "month"))


def test_what_was_written_is_there_when_opened_again(open_store):
    spans = run_spans(1)
    open_store().write(batch_of(spans))
    store = open_store()
    assert sorted(store.spans(run_id(1)), key=lambda each: each.order) == spans
    run = store.run(run_id(1))
    assert (run.summary.name, run.summary.tokens_in, run.at) == ("support-2026-09-21-00000001", 100, NOON)
    assert (store.run(run_id(2)), store.spans(run_id(2))) == (None, [])


def test_several_runs_read_together_are_as_when_read_apart(store):
    runs = list(map(run_id, range(1, 5)))
    store.write(batch_of(run_spans(1, status="open"), run_spans(2), run_spans(3), run_spans(5)))
    store.write(batch_of(run_spans(1)))
    store.eraser.drop_detail([run_id(3)], "sampled")
    reports = [
        Feedback(id=name, run=run_id(number), verdict="wrong", at=NOON - timedelta(minutes=place))
        for place, (name, number) in enumerate(zip("abcd", (1, 1, 3, 5), strict=True))
    ]
    score = Feedback(id="", run=run_id(1), verdict="score", at=NOON, assessment=Assessment("kind", 1)).keyed()
    store.write(Batch(feedback=[*reports, score]))
    assert store.spans_of(runs) == {run: store.spans(run) for run in runs[:2]}
    assert [each.id for each in sorted(store.reports_on(runs), key=lambda each: each.run)] == ["b", "a", "c"]


def test_a_batch_sent_twice_doubles_nothing(store):
    batch = batch_of(run_spans(1))
    batch.runs[0].sealed = [Sealed(run_id(1), "e1", b"sealed")]
    store.write(batch)
    store.write(batch)
    assert (len(store.spans(run_id(1))), len(store.sealed(run_id(1))), total(store, "runs")) == (3, 1, 1)


@pytest.mark.parametrize("keys", [{"runs", "absent"}, {"runs", "stop\tanswered", "stop\tabsent"}])
def test_rollups_read_for_some_keys_have_their_exact_counts(store, keys):
    store.write(batch_of(run_spans(1), run_spans(2)))
    [whole], [some] = store.rollups(RunScope(), "day"), store.rollups(RunScope(), "day", frozenset(keys))
    assert {key: some.counters.get(key, 0) for key in keys} == {
        key: whole.counters.get(key, 0) for key in keys
    }
    assert some.counters["runs"] == 2


def test_a_late_root_corrects_the_summary_and_the_counters(store):
    root, *children = run_spans(1, at=NOON - timedelta(days=40))
    store.write(batch_of([structs.replace(child, started_at=NOON) for child in children]))
    assert store.run(run_id(1)).summary.stop == "running"
    store.write(batch_of([root]))
    assert (store.run(run_id(1)).summary.stop, store.run(run_id(1)).at) == ("answered", root.started_at)
    [cell] = store.rollups(RunScope(), "day")
    assert (cell.start, cell.cohort.agent, cell.counters["runs"]) == (
        floor(root.started_at, "day"),
        "support",
        1,
    )


def test_an_open_span_never_replaces_an_ended_one(store):
    store.write(batch_of(run_spans(1)))
    store.write(batch_of(run_spans(1, status="open")))
    assert store.run(run_id(1)).summary.stop == "answered"


def test_a_trace_is_no_run_until_it_has_a_call(store):
    store.write(batch_of([span(1, 0, "other", "GET /", None)]))
    assert (numbers(store), store.run(run_id(1))) == ([], None)
    store.write(batch_of([span(1, 1, "tool", "look")]))
    assert (numbers(store), len(store.spans(run_id(1)))) == ([1], 2)


def test_a_large_run_that_trickles_in_is_exact_when_read(store):
    store.write(batch_of(run_spans(1)))
    for start in range(3, 603, 20):
        store.write(batch_of([span(1, place, "tool", "look") for place in range(start, start + 20)]))
    assert store.run(run_id(1)).summary.tool_calls == 601


def test_spans_past_a_runs_limit_are_counted_as_lost_and_its_root_still_ends_it(store, monkeypatch):
    monkeypatch.setattr("backtrail.store.batching.MAX_SPANS", 10)
    root, *children = run_spans(1)
    store.write(batch_of(children))
    store.write(batch_of([span(1, place, "tool", "look") for place in range(3, 23)]))
    store.write(batch_of([span(1, 50, "tool", "look"), root]))
    assert (len(store.spans(run_id(1))), store.run(run_id(1)).summary.stop) == (11, "answered")
    assert store.losses() == {"spans_run_too_large": 13}


def test_runs_with_no_times_keep_the_order_in_which_they_came(store):
    store.write(batch_of(*(run_spans(number, at=None) for number in (5, 9, 2))))
    assert numbers(store) == [2, 9, 5]


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, [4, 3, 2, 1]),
        ({"limit": 2}, [4, 3]),
        ({"limit": 0}, [4, 3, 2, 1]),
        ({"agent": "o'brien"}, [2]),
        ({"env": "prod"}, [1]),
        ({"env": ""}, [4, 3, 2]),
        ({"version": "v2"}, [3]),
        ({"session": "s1"}, [3]),
        ({"failed": True}, [4]),
        ({"failed": False}, [3, 2, 1]),
        ({"stop": "loop"}, [4]),
        ({"stop": "answered", "agent": "support"}, [3, 1]),
        ({"since": NOON + timedelta(hours=2), "until": NOON + timedelta(hours=4)}, [3, 2]),
        ({"id_prefix": "00000003"}, [3]),
        ({"replays": True}, [5, 4, 3, 2, 1]),
        ({"replay_of": run_id(1)}, [5]),
        ({"words": "zam-9999"}, [1]),
        ({"words": "9999"}, [2, 1]),
        ({"words": "ŻÓŁĆ where"}, [1]),
        ({"words": "status", "limit": 1}, [4]),
        ({"words": "\" OR 1=1; -- ' * NEAR("}, []),
        ({"mentions": ["ab" * 16]}, [3]),
        ({"mentions": ["ab" * 5]}, [3]),
        ({"words": "zam-1", "mentions": ["ab" * 16]}, [3, 2]),
        ({"counted": Signal.STOP.key("loop")}, [4]),
    ],
)
def test_queries(store, conditions, expected):
    at = [NOON + timedelta(hours=hours) for hours in range(6)]
    store.write(
        batch_of(
            run_spans(1, at=at[1], env="prod", text="Where is ZAM-9999? żółć"),
            run_spans(2, "o'brien", at[2], text="ZAM-1 cost 9999"),
            run_spans(4, at=at[4], brake="loop"),
            run_spans(5, at=at[5], replay_of=run_id(1)),
        )
    )
    store.write(batch_of(run_spans(3, at=at[3], version="v2", session="s1"), mentions=["ab" * 16]))
    assert numbers(store, **conditions) == expected


def test_cursors_page_through_runs_that_share_a_time(store):
    store.write(batch_of(*(run_spans(number) for number in range(1, 8))))
    cursor = store.run(run_id(4)).cursor
    assert (numbers(store, before=cursor, limit=2), numbers(store, after=cursor, limit=2)) == ([3, 2], [6, 5])


def test_cells_equal_a_pass_over_the_runs_for_any_range(store):
    chance = random.Random(1)

    def some_time():
        return NOON + timedelta(minutes=chance.choice([200, 5_000, 150_000]) * chance.uniform(-1, 1))

    runs = [run_spans(number, chance.choice("ab"), some_time()) for number in range(1, 150)]
    store.write(batch_of(*runs, run_spans(999, replay_of=run_id(1))))
    for grain in ("hour", "day", "month") * 4:
        since, until = sorted([some_time(), some_time()])
        expected, found = Counter(), Counter()
        for spans in runs:
            if since <= (at := spans[0].started_at) < until and spans[0].name == "a":
                expected.update(
                    {
                        (floor(at, grain), *item[:1]): item[1]
                        for item in run_metrics(spans, NOON).counters.items()
                    }
                )
        for cell in store.rollups(RunScope(agent="a", since=since, until=until), grain):
            found.update({(cell.start, name): count for name, count in cell.counters.items()})
        assert found == expected


@pytest.mark.parametrize("feedback_first", [True, False])
def test_wrong_makes_a_run_failed_whichever_comes_first(store, feedback_first):
    report = Feedback(id="f1", run=run_id(1), verdict="wrong", at=NOON)
    batches = [Batch(feedback=[report]), batch_of(run_spans(1))]
    for batch in batches if feedback_first else reversed(batches):
        store.write(batch)
    store.write(batch_of([span(1, 3, "tool", "late")]))
    triaged = structs.replace(report, cause="model", triaged_at=NOON)
    store.write(Batch(feedback=[triaged]))
    assert (numbers(store, failed=True), total(store, "wrong"), total(store, "runs")) == ([1], 1, 1)
    assert store.feedback() == store.feedback(run_id(1)) == [triaged]
    assert store.feedback(run_id(2)) == []


def test_a_run_is_abandoned_when_its_process_is_gone_or_it_falls_silent(store):
    no_such_process = this_process().rpartition(":")[0] + ":999999999"
    store.write(batch_of(run_spans(1, status="open", process=no_such_process)))
    store.write(batch_of(run_spans(2, status="open", process="elsewhere:1")))
    assert numbers(store, stop="abandoned") == [1]
    with time_machine.travel(now() + timedelta(minutes=31)):
        assert (numbers(store, stop="abandoned"), total(store, "failed")) == ([2, 1], 2)
        store.write(batch_of(run_spans(2)))
        assert (numbers(store, stop="answered"), total(store, "failed")) == ([2], 1)


def test_sealed_entries_come_with_all_that_they_build_on(store):
    entries = [
        Sealed(run_id(1), "h1", b"1"),
        Sealed(run_id(2), "h2", b"2", run_id(1), "h1"),
        Sealed(run_id(3), "h3", b"3", run_id(2), "h2"),
    ]
    unrelated = Sealed(run_id(1), "other", b"x")
    store.write(Batch([RunPart(run_id(1), run_spans(1), [entries[0], unrelated])]))
    store.write(Batch([RunPart(run_id(n), run_spans(n), [entries[n - 1]]) for n in (2, 3)]))
    assert sorted(store.sealed(run_id(3)), key=lambda entry: entry.id) == entries
    assert (store.holds(run_id(2), "h2"), store.holds(run_id(2), "h3")) == (True, False)


def test_pins_losses_keys_and_documents(store):
    store.write(batch_of(run_spans(1)))
    store.pin(run_id(1), True)
    for _ in range(2):
        store.write(Batch(losses={"spans_queue_full": 2}, key_ids=["hash-1"]))
    store.kv_put("tokens", "a", b"\xff1")
    store.kv_put("tokens", "b", b"2")
    store.kv_put("tokens", "b", None)
    store.check()
    usage = store.usage()
    assert store.run(run_id(1)).pinned
    assert (store.losses(), store.losses(now() + timedelta(hours=2))) == ({"spans_queue_full": 4}, {})
    assert store.kv_items("tokens") == {"a": b"\xff1"} and "tokens" in store.kv_namespaces()
    assert (usage.runs, usage.runs_with_detail, store.key_ids()) == (1, 1, ["hash-1"])


def test_a_run_whose_chunks_are_too_large_to_merge_has_the_same_summary_and_spans(open_store, monkeypatch):
    def stored(number):
        store, calls = open_store(), [span(number, place, "tool", "look") for place in range(3, 63)]
        store.write(batch_of([structs.replace(each, status="open") for each in calls[:30]]))
        for start in range(0, len(calls), 10):
            store.write(batch_of(calls[start : start + 10]))
        store.write(batch_of(run_spans(number)))
        run = store.run(run_id(number))
        return (
            run.summary.tool_calls,
            run.summary.question,
            [each.status for each in store.spans(run.summary.id)],
        )

    usual = stored(1)
    monkeypatch.setattr("backtrail.store.sqlite.runs._FULL_CHUNK_BYTES", 300)
    assert stored(2) == usual and usual[0] == 61
