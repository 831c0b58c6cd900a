import tracemalloc
from pathlib import Path
from random import Random

import pytest

from backtrail.api.analysis import findings, signals
from backtrail.trace.records import Rejection
from backtrail.trace.times import now
from benchmarks.findings import caught_shares, false_share
from tests.diagnosis.made import later, model, report, run, stored, tool


def traffic(
    first_second,
    forced,
    count=100,
    code="c1",
    name="m1",
    prompt="v1",
    tool_version="1",
    cost=0.01,
    step=1,
    **info,
):
    """`forced` runs in each hundred hit a brake."""
    return [
        run(
            model(model=name, prompt="answer", prompt_version=prompt, cost=cost),
            tool("find", fields={"version": tool_version}),
            at=later(seconds=first_second + number * step),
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


def days(first, count, forced, runs=20, **versions):
    """Traffic that is spread over each of some days."""
    return [
        spans
        for day in range(first, first + count)
        for spans in traffic((day * 24 - 12) * 3600, forced, runs, step=86400 / runs, **versions)
    ]


@pytest.mark.parametrize("lengths", [(4, 5, 3), (4, 5, 30), (40, 30, 2), (1, 1, 1)])
@pytest.mark.parametrize("part", ["code", "name", "prompt", "tool_version"])
def test_a_return_to_a_worse_version_is_a_finding_and_undoes_the_improvement(workspace, lengths, part):
    first, second, third = lengths
    stored(workspace.store, *days(0, first, 50, **{part: "1.0"}), *days(first, second, 0, **{part: "1.1"}))
    assert len(signals(workspace).improvements) == 1
    stored(workspace.store, *days(first + second, third, 50, **{part: "1.0"}))
    found = signals(workspace)
    (finding,) = found.findings
    assert "1.0 again (was 1.1), forced stops rose from 0% to 50%" in finding.text
    assert found.improvements == []
    assert [(each.at, each.change.after) for each in found.releases] == [
        (later(days=first, hours=-12), "1.1"),
        (later(days=first + second, hours=-12), "1.0"),
    ]


def test_a_rollback_within_a_day_and_beside_a_straggler(workspace):
    stored(workspace.store, *days(0, 5, 50, runs=48, code="1.0"))
    for hour, (code, forced) in enumerate([("1.1", 0)] * 3 + [("1.0", 50)] * 2):
        start = (5 * 24 - 12 + hour) * 3600
        stored(workspace.store, *traffic(start, forced, 40, code=code), *traffic(start, 0, 1, code="1.0"))
    assert "1.0 again (was 1.1)" in findings(workspace)[0].text


def test_a_bad_release_that_was_rolled_back_says_when_it_ended(workspace):
    stored(workspace.store, *days(0, 4, 0), *days(4, 3, 50, code="bad"), *days(7, 4, 0))
    found = signals(workspace)
    assert [finding.text.rpartition(". ")[2] for finding in found.findings] == [
        "It was last in use on 2026-09-27."
    ]
    assert "c1 again (was bad), forced stops fell" in found.improvements[0].text


@pytest.mark.parametrize(("of_canary", "of_baseline", "named"), [(50, 0, [["canary"]]), (50, 50, [])])
def test_a_canary_is_compared_with_what_ran_beside_it(workspace, of_canary, of_baseline, named):
    stored(workspace.store, *days(0, 10, 0, runs=40), *days(10, 4, of_baseline, runs=100))
    stored(workspace.store, *days(10, 4, of_canary, runs=10, code="canary"), *days(14, 3, 0, runs=40))
    assert blamed(workspace) == named
    assert [each.change.after for each in signals(workspace).releases] == ["canary"]


def test_releases_are_dated_and_ordered_in_a_long_range(workspace):
    for first, count, code in ((0, 59, "a"), (59, 39, "b"), (98, 1, "z"), (99, 2, "c")):
        stored(workspace.store, *days(first, count, 0, runs=2, code=code))
    found = signals(workspace)
    assert found.grain == "month"
    assert [f"{each.at:%m-%d} {each.change.after}" for each in found.releases] == [
        "11-19 b",
        "12-28 z",
        "12-29 c",
    ]


def test_models_that_share_the_traffic_for_weeks_do_not_blur_the_hour_of_an_earlier_release(workspace):
    for name in ("m1", "m2"):
        both = [*days(0, 2, 0, 4, code="a", name=name), *traffic(36 * 3600, 0, 2, code="a", name=name)]
        stored(workspace.store, *both, *traffic(48 * 3600, 0, 140, step=6 * 3600, code="b", name=name))
    releases = signals(workspace).releases
    assert [each.at for each in releases if each.change.subject == "code"] == [later(days=2)]


def test_models_that_share_the_traffic_from_the_first_runs_on_are_no_change(workspace):
    stored(workspace.store, *days(0, 3, 0, name="small"), *days(0, 3, 50, name="large", cost=0.1))
    found = signals(workspace)
    assert [each.kind for each in found.findings + found.improvements if each.kind == "change"] == []
    assert found.releases == []
    stored(workspace.store, *days(3, 2, 90, name="next", cost=0.1))
    assert [each.change.after for each in signals(workspace).releases] == ["next"]


def test_a_routed_model_that_is_idle_for_a_short_while_has_not_returned(workspace):
    stored(workspace.store, *days(0, 2, 0, 96, name="small"), *days(0, 1, 0, 96, name="large"))
    stored(workspace.store, *traffic(16 * 3600, 0, 80, step=900, name="large"))  # 16 runs later
    assert signals(workspace, grain="hour").releases == []


def test_memory_grows_in_step_with_the_number_of_versions(workspace):
    stored(workspace.store, *(traffic(n * 60, 0, 1, prompt=f"v{n}")[0] for n in range(2000)))
    tracemalloc.start()
    try:
        assert len(signals(workspace).releases) == 1999
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_a_rollback_within_minutes(workspace):
    for place, (code, forced) in enumerate([("1.0", 50), ("1.1", 0), ("1.0", 50)]):
        stored(workspace.store, *traffic(30 * place, forced, 30, code=code))
    found = signals(workspace)
    assert "1.0 again (was 1.1), forced stops rose from 0% to 50%" in found.findings[0].text
    assert [release.at for release in found.releases] == [later(seconds=30), later(seconds=60)]
