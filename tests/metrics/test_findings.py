from pathlib import Path
from random import Random

import pytest

from backtrail.api.analysis import findings, signals
from backtrail.trace.records import Rejection
from backtrail.trace.times import now
from benchmarks.findings import caught_shares, false_share
from tests.diagnosis.made import later, model, report, run, stored, tool


def traffic(
    first_second, forced, count=100, code="c1", name="m1", prompt="v1", tool_version="1", cost=0.01, **info
):
    """`forced` runs in each hundred hit a brake."""
    return [
        run(
            model(model=name, prompt="answer", prompt_version=prompt, cost=cost),
            tool("find", fields={"version": tool_version}),
            at=later(seconds=first_second + number),
            version=code,
            root={"brake": "turns" if number * forced % 100 < forced else None},
            **info,
        )
        for number in range(count)
    ]


def blamed(workspace):
    return [[change.after for change in found.changes] for found in findings(workspace) if found.changes]


@pytest.mark.parametrize("change", [{"code": "a0"}, {"name": "a0"}, {"prompt": "a0"}, {"tool_version": "a0"}])
def test_the_version_with_which_forced_stops_rose_is_named(workspace, change):
    stored(workspace.store, *traffic(0, 4))
    after = stored(workspace.store, *traffic(100, 25, **change))
    (found,) = findings(workspace)
    assert "a0 (was " in found.text
    assert "forced stops rose from 4% to 25%" in found.text
    assert found.runs
    assert all(run_id in after and workspace.store.run(run_id).summary.failed for run_id in found.runs)


@pytest.mark.parametrize("culprit", ["name", "tool_version"])
def test_harmless_releases_before_and_after_a_bad_one_are_not_blamed(workspace, culprit):
    stored(workspace.store, *traffic(0, 4), *traffic(100, 4, code="c2"))
    stored(workspace.store, *traffic(200, 30, code="c2", **{culprit: "bad"}))
    stored(workspace.store, *traffic(300, 30, code="c3", **{culprit: "bad"}))
    assert blamed(workspace) == [["bad"]]


def test_changes_that_came_together_are_named_together(workspace):
    stored(workspace.store, *traffic(0, 4), *traffic(100, 30, code="c2", prompt="v2", tool_version="2"))
    assert [sorted(versions) for versions in blamed(workspace)] == [["2", "c2", "v2"]]


def test_a_bad_release_that_was_soon_replaced(workspace):
    for place, forced in enumerate([4, 4, 4, 35, 4, 4, 4]):
        stored(workspace.store, *traffic(100 * place, forced, code=f"c{place}"))
    assert blamed(workspace) == [["c3"]]


def test_a_change_for_the_better_is_no_finding(workspace):
    stored(workspace.store, *traffic(0, 30), *traffic(100, 3, name="m2"))
    found = signals(workspace)
    assert found.findings == []
    assert "fell from 30% to 3%" in found.improvements[0].text


def test_cost_and_wrong_answers_move_too(workspace):
    stored(workspace.store, *traffic(0, 0))
    for run_id in stored(workspace.store, *traffic(100, 0, tool_version="2", cost=0.02))[:15]:
        report(workspace.store, run_id)
    (found,) = findings(workspace)
    assert "tool find 2 (was 1), wrong answers rose from 0% to 15% and the typical cost" in found.text


def test_environments_are_never_compared(workspace):
    stored(workspace.store, *traffic(0, 2, env="prod"), *traffic(100, 40, name="m2", env="staging"))
    assert findings(workspace) == []


def test_a_key_outlasts_new_runs(workspace):
    stored(workspace.store, *traffic(0, 4), *traffic(100, 25, name="m2"))
    keys = [found.key for found in findings(workspace)]
    stored(workspace.store, *traffic(90_000, 30, name="m2"))
    assert [found.key for found in findings(workspace)] == keys != []


@pytest.mark.parametrize("days", [21, 90])
def test_a_rising_rejection(workspace, days):
    refused = {"status": "rejected", "rejection": Rejection("denied", "")}
    for day in range(days):
        calls = [
            tool("find", fields=refused if day >= days - 5 and number < 3 else None) for number in range(6)
        ]
        stored(workspace.store, *(run(call, at=later(days=day)) for call in calls))
    (found,) = findings(workspace)
    assert "rejected as “denied” are rising" in found.text


def test_a_long_run_and_a_dear_tail(workspace):
    ids = stored(workspace.store, *(run(*[model(cost=0.01)] * turns) for turns in [2] * 8 + [9, 12]))
    assert {found.kind: found.runs for found in findings(workspace)} == {
        "long_run": ids[-1:],
        "cost_tail": ids[-1:],
    }


def test_check_exits_1_on_a_crossed_alert(cli, workspace):
    stored(workspace.store, run(model(), at=now()), run(model(), at=now(), root={"brake": "budget"}))
    assert "No findings" in cli("signals", "--check").stdout
    Path("backtrail.toml").write_text("[alerts]\nforced_share = 0.2\nsteps_p95 = 5")
    assert (
        "forced stops is 50% over 2 runs, above the alert at 20%"
        in cli("signals", "--check", status=1).stdout
    )


def test_steady_traffic_seldom_raises_a_change_and_a_real_one_is_caught():
    random = Random(1)
    assert false_share(random, weeks=150, runs=300, releases=2) < 0.05
    assert caught_shares(random, weeks=60, releases=0)[1] >= 0.9


def test_the_demo_blames_the_worse_model_and_no_other_version(demo, cli):
    changes = [change for found in cli("signals", "--json")["findings"] for change in found["changes"]]
    assert [(change["subject"], change["after"]) for change in changes] == [("model", "scripted-support-v2")]
    assert "forced stops rose" in cli("signals").stdout
