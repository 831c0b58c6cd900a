"""Scores from outside a run, and the runs of each problem, on every store."""

from datetime import timedelta

from backtrail.store.budget import spend
from backtrail.store.interface import Batch
from backtrail.store.new_runs import NewRuns
from backtrail.store.query import NumberFilter, RunQuery, RunScope, TextFilter
from backtrail.trace.counters import SCORE_UNITS, Signal
from backtrail.trace.records import Assessment, Failure, Feedback, Rejection
from backtrail.trace.symptoms import without_text
from tests.store.samples import NOON, batch_of, run_id, run_spans

DAY = timedelta(days=1)


def assessed(number, verdict, name, value):
    found = Assessment(name, value, definition="1" if verdict == "check" else None)
    return Batch(
        feedback=[Feedback(id="", run=run_id(number), verdict=verdict, at=NOON, assessment=found).keyed()]
    )


def rejected(number, reason, **run):
    spans = run_spans(number, **run)
    spans[2].status, spans[2].rejection = "rejected", Rejection("refused", reason)
    return spans


def counts(store, **scope):
    return sorted((each.runs, each.users) for each in store.problems.totals(RunScope(**scope)))


def test_a_score_counts_once_whether_it_comes_before_its_run_or_after_its_detail_has_gone(store):
    store.write(assessed(1, "score", "helpful", 2))
    store.write(batch_of(run_spans(1), run_spans(2)))
    store.eraser.drop_detail([run_id(2)], "expired")
    for value in (5, 3.5):
        store.write(assessed(2, "score", "helpful", value))

    [low] = store.runs(RunQuery(filters=[NumberFilter("score.helpful", "<", 3)]))
    assert (low.summary.id, store.run(run_id(2)).summary.scores) == (run_id(1), {"helpful": 3.5})
    [rollup] = store.rollups(RunScope(), "month")
    assert rollup.counters[Signal.SCORED.key("helpful")] == 2
    assert rollup.counters[Signal.SCORE_SUM.key("helpful")] == 5.5 * SCORE_UNITS
    assert store.feedback() == [] and len(store.feedback(assessments=True)) == 2


def test_runs_are_grouped_without_numbers_and_their_counts_outlive_the_detail(store):
    runs = [
        rejected(1, "order 17 is closed", user="a", env="prod"),
        rejected(2, "order ZAM-99 is closed", user="a", at=NOON + DAY, version="2"),
        rejected(3, "order 4 is closed", user="b", at=NOON + DAY),
        rejected(4, "no seats"),
        rejected(5, "no seats", replay_of=run_id(4)),
        run_spans(6),
    ]
    store.write(batch_of(*runs))
    store.write(batch_of(*runs))
    store.eraser.drop_detail([run_id(1), run_id(4)], "expired")

    assert counts(store) == [(1, 0), (3, 2)]
    assert counts(store, env="prod") == [(1, 1)] and counts(store, since=NOON + DAY) == [(2, 2)]
    [closed] = store.run(run_id(1)).summary.problems
    assert list(store.problems.by_day(RunScope())[closed].values()) in ([1, 2], [2, 1])
    newest, oldest = (
        store.problems.examples(RunScope(), [closed], 2, oldest=way)[closed] for way in (False, True)
    )
    assert [run.summary.id for run in newest + oldest] == list(map(run_id, (3, 2, 1, 2)))
    assert len(store.runs(RunQuery(filters=[TextFilter("problem", (closed,))]))) == 3

    forgotten = store.run(run_id(1)).summary
    forgotten.user, forgotten.symptoms = None, without_text(forgotten.symptoms)
    store.eraser.scrub([forgotten])
    assert counts(store, env="prod") == [(1, 0)] and store.run(run_id(1)).summary == forgotten

    store.eraser.drop_summaries(NOON + 10_000 * DAY)
    assert counts(store) == []


def test_erased_kinds_of_rejection_are_counted_as_other(store):
    runs = [run_spans(number) for number in range(1, 5)]
    for spans, kind in zip(runs, ("zoë is away", "no seats", "no seats", "denied"), strict=True):
        spans[2].status, spans[2].rejection = "rejected", Rejection(kind, "")
    store.write(batch_of(*runs))
    store.eraser.drop_detail([run_id(number) for number in range(1, 5)], "expired")

    def kinds():
        [rollup] = store.rollups(RunScope(), "month")
        prefix = Signal.WITH_REJECTION_KIND.key("")
        return {key.removeprefix(prefix): n for key, n in rollup.counters.items() if key.startswith(prefix)}

    assert kinds() == {"zoë is away": 1, "no seats": 2, "denied": 1}
    forgotten = [store.run(run_id(number)).summary for number in (2, 4)]
    for summary in forgotten:
        summary.symptoms = without_text(summary.symptoms)
    store.eraser.scrub(forgotten)
    store.eraser.scrub_labels(["zoë is away"])
    store.eraser.compact()
    store.write(assessed(1, "score", "helpful", 2))
    assert kinds() == {"(other)": 2, "no seats": 1, "denied": 1}


def test_a_run_that_failed_for_one_reason_is_in_one_problem(store):
    crashed = run_spans(1, status="error")
    for span, line in ((crashed[0], 10), (crashed[2], 20)):
        span.status, span.error = "error", Failure("KeyError", "17", [f"shop:parse:{line}"])
    store.write(batch_of(crashed, rejected(2, "no seats", brake="loop"), rejected(3, "no seats")))
    for number in (1, 2, 3):
        store.write(assessed(number, "check", "polite", 0))

    def kinds(number):
        run = store.run(run_id(number)).summary
        return [(each.kind, each.name, each.place) for each in run.symptoms if each.id in run.problems]

    assert kinds(1) == [("error", "KeyError", "order_status (shop:parse)")]
    assert kinds(2) == [("brake", "loop", "")] and kinds(3) == [("check", "polite", "")]
    store.write(assessed(3, "check", "polite", None))
    assert (
        kinds(3) == [("rejection", "no seats", "order_status")] and store.run(run_id(3)).summary.scores == {}
    )

    report = Feedback(id="1", run=run_id(3), verdict="wrong", at=NOON, cause="model", span=f"{3:016x}")
    store.write(Batch(feedback=[report]))
    store.eraser.drop_detail([run_id(3)], "expired")
    store.write(assessed(3, "score", "helpful", 1))
    assert kinds(3) == [("triage", "model", "order_status")] and counts(store) == [(1, 0)] * 3


def test_each_run_is_new_once_it_has_ended_and_only_one_server_gets_it(store, monkeypatch):
    def taken(follower):
        return [run.summary.id for runs in follower.batches(2) for run in runs]

    first = NewRuns(store, "job", exclusive=True)
    monkeypatch.setattr("backtrail.store.new_runs.this_process", lambda: "elsewhere:1")
    second = NewRuns(store, "job", exclusive=True)
    store.write(batch_of(run_spans(1), run_spans(2, status="open"), run_spans(3, replay_of=run_id(1))))
    assert taken(second) == []  # it has made its claim
    assert (taken(first), taken(second), taken(second)) == ([], [run_id(1)], [])
    store.write(batch_of(run_spans(2)))
    assert (taken(first), taken(second)) == ([], [run_id(2)])


def test_processes_share_a_daily_budget(store, monkeypatch):
    assert spend(store, "judge", 3) and spend(store, "judge", 3)
    monkeypatch.setattr("backtrail.store.budget.this_process", lambda: "elsewhere:1")
    assert [spend(store, "judge", 3) for _ in range(2)] == [True, False]
    monkeypatch.setattr("backtrail.store.budget.now", lambda: NOON + 10_000 * DAY)
    assert spend(store, "judge", 3) and len(store.kv_items("budget judge")) == 1
