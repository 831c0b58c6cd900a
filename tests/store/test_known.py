"""What every store must do with known values."""

from datetime import timedelta

from msgspec import structs

from backtrail.store.interface import Batch, KnownRecord, RemaskTask, RunPart, Sealed
from backtrail.store.known import fingerprint, load_records, tasks_after, work_of
from backtrail.store.query import RunQuery, RunScope
from backtrail.trace.times import now
from backtrail.trace.values import encode
from tests.disk import readable_bytes
from tests.store.clickhouse.probes import on_disk
from tests.store.samples import batch_of, run_id, run_spans

ONE, TWO, OTHER = run_id(1), run_id(2), run_id(3)


def record(run, name, session="s", holds="personal"):
    return KnownRecord(run, name, session, holds, b"" if holds == "nothing" else name.encode())


def stored(store, batch):
    store.write(batch)
    return {(task.run, task.whole_session, task.sealed_too) for task in tasks_after(batch, store.known)}


def test_a_run_loads_what_its_session_knows(store):
    records = [record(ONE, "a"), record(ONE, "b", ""), record(TWO, "c"), record(OTHER, "d", "another")]
    for _ in range(2):
        store.write(Batch(known=records))
    loaded = load_records(store.known, [TWO], have=["a"])
    assert sorted((each.id, each.blob) for each in loaded) == [("a", b""), ("b", b"b"), ("c", b"c")]
    assert [each.id for each in load_records(store.known, [], ["another"])] == ["d"]


def test_only_text_that_was_masked_without_a_value_needs_masking_again(store):
    first = Batch([RunPart(ONE, run_spans(1), masked_with=fingerprint("a"))], known=[record(ONE, "a")])
    assert stored(store, first) == set()
    informed = RunPart(TWO, run_spans(2), masked_with=fingerprint("a"))
    assert stored(store, Batch([informed], known=[record(TWO, "b", holds="nothing")])) == set()
    assert stored(store, Batch([RunPart(TWO, run_spans(2))])) == {(TWO, False, False)}
    assert stored(store, Batch(known=[record(TWO, "c", holds="withheld")])) == {(TWO, True, True)}


def test_a_task_added_during_a_pass_outlasts_it(store):
    first, second = RemaskTask(ONE, True, False, 1), RemaskTask(ONE, False, True, 2)
    store.known.add_tasks([first, second])
    assert set(store.known.tasks()) == {first, second}
    store.known.finish([first])
    assert store.known.tasks() == [second]


def test_rewriting_updates_spans_summary_search_and_vault(store):
    def edit(spans):
        if any(span.name != "renamed" for span in spans):
            return [structs.replace(span, name="renamed") for span in spans], {"ab" * 16}
        return None

    store.write(Batch([RunPart(ONE, run_spans(1), [Sealed(ONE, "e", b"old")])]))
    before = store.run(ONE).summary
    assert not store.runs(RunQuery(words="renamed"))
    store.known.rewrite({ONE: edit, OTHER: edit})
    store.known.reseal([Sealed(ONE, "e", b"new"), Sealed(ONE, "absent", b"new")])
    store.known.finish([])
    assert {span.name for span in store.spans(ONE)} == {"renamed"}
    assert [entry.blob for entry in store.sealed(ONE)] == [b"new"]
    [found] = store.runs(RunQuery(words="renamed"))
    assert (found.summary.cost, found.summary.steps) == (before.cost, before.steps)
    assert store.runs(RunQuery(mentions=["ab" * 16])) == [found]


def test_old_records_expire_once_their_run_has_no_detail(store):
    for number in (1, 2):
        store.write(structs.replace(batch_of(run_spans(number)), known=[record(run_id(number), "a")]))
    store.eraser.drop_detail([ONE], "sampled")
    store.known.expire(now() - timedelta(hours=1))
    assert len(store.known.records([ONE, TWO])) == 2
    store.known.expire(now() + timedelta(hours=1))
    assert [each.run for page in store.known.pages() for each in page if each.blob] == [TWO]
    store.known.drop([ONE, TWO])
    assert list(store.known.pages()) == []


def test_an_expired_run_is_masked_again_by_its_session_but_not_loaded_by_its_writers(store):
    store.write(structs.replace(batch_of(run_spans(1)), known=[record(ONE, "a")]))
    store.eraser.drop_detail([ONE], "expired")
    for _ in range(2):
        store.known.expire(now() + timedelta(hours=1))
        assert list(store.known.pages()) == [[record(ONE, "a", "~s", "nothing")]]
    assert load_records(store.known, [], ["s"]) == []
    store.write(batch := Batch(known=[record(TWO, "b")]))
    assert {each.run for each in work_of(tasks_after(batch, store.known), store.known)} == {ONE, TWO}
    store.eraser.drop_summaries(now() + timedelta(days=400))
    store.known.expire(now() + timedelta(hours=2))
    assert list(store.known.pages()) == []


def test_no_sum_keeps_the_old_name_of_a_rewritten_step(store):
    def edit(spans):
        return [structs.replace(span, name=span.name.replace("quokka", "masked")) for span in spans], set()

    spans = run_spans(1)
    step = structs.replace(spans[-1], id="e" * 16, kind="step", name="quokka", parent=spans[0].id)
    store.write(batch_of([*spans, step]))
    assert b"quokka" in encode(store.rollups(RunScope(), "month"))
    store.known.rewrite({ONE: edit})
    store.known.finish([])
    if hasattr(store.database, "layout"):
        assert not on_disk(store, ["quokka"])
    else:
        assert b"quokka" not in readable_bytes(store.database.path.parent)
    assert b"masked" in encode(store.rollups(RunScope(), "month"))
