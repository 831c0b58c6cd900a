import json
import math
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backtrail.api.analysis import signals
from backtrail.api.runs import runs
from backtrail.metrics.totals import Totals
from backtrail.settings import load_settings
from backtrail.store.interface import Batch
from backtrail.store.query import RunQuery
from backtrail.trace.counters import Signal
from backtrail.trace.records import BRAKES, Rejection, ToolCall
from backtrail.trace.run_metrics import run_metrics
from backtrail.workspace import Workspace
from tests.diagnosis.made import later, model, report, run, step, stored, tool
from tests.store.samples import NOON, batch_of

CALLS = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["find", "send"]),
        "seconds": st.floats(1e-4, 1e3),
        "rejected": st.sampled_from([None, None, "invalid_arguments", "not_found"]),
        "retries": st.integers(0, 2),
        "cost": st.floats(1e-5, 10),
        "tokens": st.integers(1, 200_000),
    }
)
RUNS = st.fixed_dictionaries(
    {
        "minute": st.integers(0, 100 * 24 * 60),
        "brake": st.sampled_from([None, None, *BRAKES]),
        "calls": st.lists(CALLS, min_size=1, max_size=4),
        "version": st.sampled_from(["a", "b"]),
    }
)


def spans_of(plan):
    def calls(call):
        refusal = (
            {"status": "rejected", "rejection": Rejection(call["rejected"], "")} if call["rejected"] else {}
        )
        fields = {"duration_s": call["seconds"], "retries": call["retries"], **refusal}
        return model(cost=call["cost"], tokens_in=call["tokens"]), tool(call["name"], fields=fields)

    steps = [step("work", *calls(call)) for call in plan["calls"]]
    return run(
        *steps, at=later(minutes=plan["minute"]), version=plan["version"], root={"brake": plan["brake"]}
    )


def assert_percentiles(found, values, tolerance):
    ordered = sorted(values)
    expected = [ordered[math.ceil(p * len(ordered) / 100) - 1] for p in (50, 90, 95, 100)]
    assert [found.p50, found.p90, found.p95, found.max] == pytest.approx(expected, rel=tolerance)


@settings(max_examples=25)
@given(st.lists(RUNS, min_size=1, max_size=12), st.randoms(use_true_random=False))
def test_signals_equal_a_pass_over_all_runs_though_spans_come_late_and_twice(plans, random):
    since = random.choice(plans)["minute"]
    spans = [span for plan in plans for span in spans_of(plan)]
    spans += random.sample(spans, len(spans) // 2)
    random.shuffle(spans)
    with (
        tempfile.TemporaryDirectory() as folder,
        Workspace(load_settings({"dir": Path(folder)})) as workspace,
    ):
        for start in range(0, len(spans), 15):
            some = spans[start : start + 15]
            ids = sorted({span.run for span in some})
            workspace.store.write(
                batch_of(*([span for span in some if span.run == run_id] for run_id in ids))
            )
        found = signals(workspace, since=later(minutes=since).isoformat())

    plans = [plan for plan in plans if plan["minute"] >= since]
    calls = [call for plan in plans for call in plan["calls"]]
    costs = [sum(call["cost"] for call in plan["calls"]) for plan in plans]
    assert found.runs == len(plans) == sum(period.runs for period in found.periods)
    assert found.stops == Counter(plan["brake"] or "answered" for plan in plans)
    assert found.brakes == Counter(plan["brake"] for plan in plans if plan["brake"])
    assert found.forced_share == sum(found.brakes.values()) / len(plans)
    assert found.rejections == Counter(call["rejected"] for call in calls if call["rejected"])
    assert found.retries == Counter(call["name"] for call in calls for _ in range(call["retries"]))
    assert found.argument_error_rate == found.rejections.get("invalid_arguments", 0) / len(calls)
    assert found.tokens["in"] == sum(call["tokens"] for call in calls)
    assert found.cost.total == pytest.approx(sum(costs), abs=1e-8)
    assert_percentiles(found.steps, [len(plan["calls"]) for plan in plans], 0)
    assert_percentiles(found.cost, costs, 0.01)
    assert_percentiles(found.tokens_by_turn[0], [plan["calls"][0]["tokens"] for plan in plans], 0.01)
    for name in {call["name"] for call in calls}:
        assert_percentiles(found.step_seconds[name], [c["seconds"] for c in calls if c["name"] == name], 0.01)


def test_runs_with_no_price_are_counted_and_never_free(workspace):
    stored(workspace.store, run(model()), run(model()))
    cost = signals(workspace).cost
    assert (cost.p50, cost.total, cost.unpriced_runs) == (None, None, 2)


def test_the_dearest_runs_share_of_the_bill_and_the_context_window(workspace):
    costs = [0.01] * 19 + [0.81]
    stored(
        workspace.store,
        *(run(model(cost=cost, model="m", tokens_in=900, context_window=1000)) for cost in costs),
    )
    found = signals(workspace)
    assert found.cost.top_share == pytest.approx(0.81, rel=0.01)
    assert found.tokens_by_turn[0].window_share == pytest.approx(0.9, rel=0.01)
    assert [finding.kind for finding in found.findings] == ["context"]


def test_each_bar_lists_its_runs(workspace):
    stored(workspace.store, *(run(*[model(cost=0.01)] * turns) for turns in (1, 1, 2, 5)))
    found = signals(workspace)
    for bar in found.steps.bars + found.cost.bars:
        assert len(runs(workspace, counted=bar.counted)) == bar.runs
    assert [bar.runs for bar in found.steps.bars] == [2, 1, 1]


def test_a_retry_costs_the_turn_that_asked_for_it(workspace):
    asks = [ToolCall(None, "find", None)]
    failed, worked = (
        tool("find", fields={"status": status, "duration_s": 2.0}) for status in ("error", "ok")
    )
    stored(workspace.store, run(model(cost=0.01, asks=asks), failed, model(cost=0.02, asks=asks), worked))
    (row,) = signals(workspace).retry_rows
    assert (row.name, row.retries, row.cost, row.seconds) == ("find", 1, 0.02, 2.0)


def test_triage_counts_as_a_root_cause_and_an_argument_error(workspace):
    first, second = stored(workspace.store, run(tool("find")), run(tool("find"), at=later(days=20)))
    report(workspace.store, first, cause="model")
    report(workspace.store, first, cause="tool_argument", span="2")
    report(workspace.store, second, cause="model")
    found = signals(workspace)
    assert found.root_causes_by_month == {"2026-09": {"tool_argument": 1}, "2026-10": {"model": 1}}
    assert found.argument_error_rate == 0.5


def test_lost_spans_are_counted_apart_from_lost_values(workspace):
    workspace.store.write(Batch(losses={"spans_queue_full": 3, "values_queue_full": 9}))
    assert signals(workspace).storage.spans_lost == 3


def test_a_runs_counters_stay_few_whatever_the_names():
    names = [f"order {number}" for number in range(1000, 3000)] + [
        f"step {chr(0x4E00 + n)}" for n in range(2000)
    ]
    counters = run_metrics(run(*(step(name, duration_s=1.0) for name in names)), NOON).counters
    assert len(counters) < 80
    assert sum(count for name, count in counters.items() if name.startswith("step\t")) == len(names)


def test_the_airline_transcripts(cli, shared):
    folder = shared / "chats" / "tau-airline"
    expected = json.loads((folder / "expected.json").read_text())
    ids = cli("import", folder / "gpt-4o-airline.json.gz", "--json")["runs"]
    found = cli("signals", "--check", "--json", status=1)
    assert (found["runs"], found["tool_calls"]) == (expected["runs"], expected["tool_calls"])
    turns = found["turns"]
    assert {"total": turns["total"], "median": turns["p50"], "max": turns["max"]} == expected["turns"]
    assert found["rejections_by_tool"] == expected["tool_errors_by_tool"]
    (loops,) = found["findings"]
    assert sorted(map(ids.index, loops["runs"])) == expected["runs_with_identical_call_3_or_more_times"]


def test_an_empty_store_has_no_figures_and_passes_the_check(cli):
    found = cli("signals", "--check", "--json")
    assert (found["runs"], found["forced_share"], found["steps"]["p50"]) == (0, None, None)
    assert "backtrail demo" in cli("signals").stdout


def test_a_range_that_ends_before_it_starts_is_refused(cli):
    assert "Swap" in cli("signals", "--since", "1d", "--until", "2d", status=2).stderr


def test_names_stay_text_in_the_terminal(cli, workspace):
    name = "[bold]\x1b[2Jx"
    refused = {"status": "rejected", "rejection": Rejection(name, ""), "duration_s": 1.0, "retries": 1}
    first, second = stored(workspace.store, run(tool(name, fields=refused), agent=name), run(tool("other")))
    for printed in (cli("signals").stdout, cli("compare", first, second).stdout):
        assert "\x1b" not in printed
        assert "[bold]\\x1b[2Jx" in printed


def test_a_mistyped_signal_is_an_error_and_never_zero():
    totals = Totals([{"forced": 2, "stop\tturns": 2}])
    assert (totals[Signal.FORCED], totals.count(Signal.STOP, "turns")) == (2, 2)
    with pytest.raises(AttributeError):
        totals["forcde"]
    with pytest.raises(TypeError, match="reason"):
        totals[Signal.STOP]


def test_a_signal_with_a_caption_is_listed_with_its_runs(cli, workspace):
    paid, _ = stored(workspace.store, run(tool("pay", fields={"effect": "irreversible"})), run(model()))
    (row,) = signals(workspace).counts
    assert [found.summary.id for found in workspace.store.runs(RunQuery(counted=row.counted))] == [paid]
    assert "Irreversible calls" in cli("signals").stdout
