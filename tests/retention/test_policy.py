import os
import time
from datetime import timedelta

import pytest
import time_machine
from msgspec import structs

import backtrail
from backtrail.api import retention as keeping
from backtrail.api.audit import audit_list, audit_verify
from backtrail.errors import BacktrailError, Expired
from backtrail.retention import policy
from backtrail.retention.policy import Pruned, in_sample, prune_when_due, scheduled_pruning
from backtrail.settings import Retention, load_settings
from backtrail.store.interface import Batch
from backtrail.store.query import RunQuery
from backtrail.trace.raw import RawSpan
from backtrail.trace.records import Feedback
from backtrail.trace.times import now, parse_time
from backtrail.workspace import Workspace
from tests.agents import serve
from tests.diagnosis.made import run as run_of
from tests.diagnosis.made import tool
from tests.store.samples import batch_of

NO_SAMPLE = "[retention]\nkeep_first_per_day = 0\nsample_rate = 0\n"


@pytest.fixture
def unsampled(tmp_path):
    (tmp_path / "backtrail.toml").write_text(NO_SAMPLE)


def held(workspace, run):
    """What is left of a run."""
    store = workspace.store
    parts = {"summary": store.run(run), "spans": store.spans(run), "vault": store.sealed(run)}
    return " ".join(name for name, part in parts.items() if part)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("traces.db*"))


def test_each_age_leaves_exactly_what_the_table_says(unsampled, workspace, prune, cli):
    runs = {
        "good": serve(),
        "failed": serve(brake="turns"),
        "wrote": serve(mail_to="anna@example.com"),
        "met an error": serve("broken"),
        "pinned": serve(),
    }
    assert backtrail.flush(30)
    assert cli("pin", runs["pinned"], "--json")["pinned"]

    def left():
        return [held(workspace, run) for run in runs.values()]

    everything = "summary spans vault"
    prune(hours=47)
    assert left() == [everything] * 5
    assert cli("prune", "--now", (now() + timedelta(days=5)).isoformat(), "--json")["values"] == 3
    assert left() == ["summary", *["summary spans"] * 3, everything]
    prune(days=13)
    assert left() == ["summary", *["summary spans"] * 3, everything]
    prune(days=15)
    assert left() == [*["summary"] * 4, everything]
    prune(days=12 * 31)
    assert left() == [*["summary"] * 4, everything]
    prune(days=14 * 31)
    assert left() == [*[""] * 4, everything]
    assert [call.run for call in audit_list(workspace)] == [runs["wrote"]]

    keeping.pin(workspace, runs["pinned"], False)
    head = audit_verify(workspace).head
    prune(days=5 * 366)
    assert left() == [""] * 5
    assert audit_list(workspace) == []
    assert audit_verify(workspace, head).ok


def test_sampling_changes_no_figure(tmp_path, cli):
    (tmp_path / "backtrail.toml").write_text("[retention]\nkeep_first_per_day = 0\n")
    good, braked = [serve() for _ in range(100)], [serve(brake="loop") for _ in range(5)]
    assert backtrail.flush(30)
    before = cli("signals", "--json")
    cli("prune", "--now", (now() + timedelta(days=5)).isoformat())
    after = cli("signals", "--json")
    assert (after["runs"], round(after["forced_share"], 3)) == (105, 0.048)
    assert {**before, "storage": None} == {**after, "storage": None}
    with Workspace() as workspace:
        kept = {run for run in good + braked if workspace.store.spans(run)}
    assert kept == {*braked, *(run for run in good if in_sample(run, 0.1))}


def test_odd_times_and_endless_retention_remove_nothing():
    run = serve()
    assert backtrail.flush(30)
    endless = dict.fromkeys(("vault_hours", "sample_after_hours", "detail_days"), float("inf"))
    with Workspace(load_settings({"retention": endless | {"summary_months": 10**9}})) as workspace:
        for at in ("0001-01-01", "9999-12-31"):
            keeping.prune(workspace, at)
        with pytest.raises(BacktrailError, match="as a date"):
            keeping.prune(workspace, "49h")
        assert held(workspace, run) == "summary spans vault"


def test_the_sample_is_a_tenth_even_of_ids_that_count_up():
    assert 900 < sum(in_sample(f"{n:032x}", 0.1) for n in range(10_000)) < 1100


def test_each_agents_first_runs_of_a_day_are_kept_at_every_pass(tmp_path):
    (tmp_path / "backtrail.toml").write_text("[retention]\nkeep_first_per_day = 2\nsample_rate = 0\n")
    runs = [serve(agent=agent) for agent in ("a", "a", "a", "b", "a", "b")]
    assert backtrail.flush(30)
    with Workspace() as workspace:
        for hours in (120, 121):
            keeping.prune(workspace, (now() + timedelta(hours=hours)).isoformat())
            assert [bool(workspace.store.spans(run)) for run in runs] == [
                True,
                True,
                False,
                True,
                False,
                True,
            ]


def test_a_run_marked_wrong_is_whole_until_triaged_or_for_14_days(unsampled, workspace, prune):
    triaged, waiting = serve(), serve()
    assert backtrail.flush(30)
    reports = [Feedback(id=run, run=run, verdict="wrong", at=now()) for run in (triaged, waiting)]
    workspace.store.write(Batch(feedback=reports))
    prune(days=5)
    assert held(workspace, triaged) == held(workspace, waiting) == "summary spans vault"
    reports[0].triaged_at = now()
    workspace.store.write(Batch(feedback=reports))
    prune(days=5)
    assert (held(workspace, triaged), held(workspace, waiting)) == ("summary spans", "summary spans vault")
    prune(days=15)
    assert held(workspace, waiting) == "summary"


def test_a_run_whose_detail_is_gone_shows_its_summary_and_says_why(unsampled, workspace, prune, cli):
    run = serve()
    prune(days=5)
    shown = cli("show", run, "--json")
    assert (shown["spans"], shown["run"]["tool_calls"], shown["run"]["question"]) == ([], 1, None)
    assert "sampled out" in cli("show", run).stdout
    assert "sampled out" in cli("reveal", run, status=1).stderr
    with pytest.raises(Expired, match="nothing left to pin"):
        keeping.pin(workspace, run)


def test_a_prune_shrinks_the_files_and_leaves_no_byte(workspace, prune, data_dir, stored_bytes):
    for _ in range(40):
        serve(f"quokkamarker {os.urandom(20_000).hex()}")
    assert backtrail.flush(30)
    assert len(workspace.store.runs(RunQuery(words="quokkamarker"))) == 40  # which builds the index
    prune(hours=1)
    before = size_of(data_dir)
    assert b"quokkamarker" in stored_bytes()
    prune(days=15)
    assert size_of(data_dir) < before / 2
    assert b"okkamarker" not in stored_bytes()


def test_a_script_that_ends_at_once_prunes_the_store_by_itself(workspace, script, tmp_path):
    workspace.store.write(batch_of(old := run_of(tool("find"))))
    (tmp_path / "backtrail.toml").write_text("[retention]\ndetail_days = 0\n")
    done = script("import backtrail\nwith backtrail.run('nightly'): pass")
    assert (held(workspace, old[0].run), done.stderr) == ("summary", "")


def test_pruning_can_pause_between_slices(workspace):
    runs = [serve() for _ in range(5)]
    assert backtrail.flush(30)
    time.sleep(0.1)  # ages go by uptime, which counts in hundredths of a second
    slices = scheduled_pruning(workspace.store, Retention(vault_hours=0), timedelta(0), slice_runs=2)
    for left in (3, 1, 0):
        next(slices, None)
        assert sum(workspace.store.run(run).vault for run in runs) == left


@pytest.mark.parametrize(
    ("stored", "expires"),
    [
        ("2026-09-21T10:00", "2026-09-23T10:00"),  # Monday
        ("2026-09-24T10:00", "2026-09-28T10:00"),
        ("2026-09-25T23:00", "2026-09-29T23:00"),
        ("2026-09-26T10:00", "2026-09-30T00:00"),
        ("2026-09-27T23:59", "2026-09-30T00:00"),
    ],
)
@pytest.mark.parametrize("setting", [{}, {"vault_hours": 48, "sample_after_hours": 48}])
def test_the_default_hours_leave_out_the_weekend_and_a_users_do_not(workspace, stored, expires, setting):
    with time_machine.travel(start := parse_time(stored), tick=False):
        workspace.store.write(batch_of(run_of(tool("find")), run_of(tool("find"), root={"brake": "loop"})))
    end = start + timedelta(hours=48) if setting else parse_time(expires)
    retention = Retention(keep_first_per_day=0, sample_rate=0, **setting)
    assert policy.prune(workspace.store, retention, end - timedelta(seconds=1)) == Pruned()
    assert policy.prune(workspace.store, retention, end + timedelta(seconds=1)) == Pruned(values=1, sampled=1)


def test_a_wrong_run_keeps_its_session_and_an_eval_case_its_values(unsampled, workspace, prune):
    before, wrong, after, other = (serve(session=session) for session in "aaab")
    assert backtrail.flush(30)
    report = Feedback(id="r", run=wrong, verdict="wrong", at=now())

    def left_after(**changes):
        workspace.store.write(Batch(feedback=[structs.replace(report, **changes)]))
        prune(days=6)
        return {held(workspace, run) for run in (before, wrong, after)}

    assert left_after() == left_after(triaged_at=now(), action="eval_case") == {"summary spans vault"}
    assert held(workspace, other) == "summary"
    assert left_after(triaged_at=now(), action="none") == {"summary spans"}


def test_an_eval_case_triaged_on_the_last_day_has_time_to_be_made(workspace, prune):
    run, late = serve(), now() + timedelta(days=13, hours=23)
    assert backtrail.flush(30)
    report = Feedback(id="r", run=run, verdict="wrong", at=now(), triaged_at=late, action="eval_case")
    workspace.store.write(Batch(feedback=[report]))
    prune(days=15)
    assert held(workspace, run) == "summary spans vault"
    prune(days=19)
    assert held(workspace, run) == "summary"


def test_a_pass_that_ended_before_it_compacted_is_finished_by_the_next(workspace, stored_bytes):
    run = serve("quokkamarker")
    assert backtrail.flush(30)
    store, retention = workspace.store, workspace.settings.retention
    assert store.runs(RunQuery(words="quokkamarker"))  # which builds the index
    prune_when_due(store, retention)
    store.eraser.drop_detail([run], "expired")
    assert b"okkamarker" in stored_bytes()
    with time_machine.travel(time.time() + 3600):
        prune_when_due(store, retention)
    assert b"okkamarker" not in stored_bytes()


def test_a_trace_without_a_run_is_not_counted_as_a_run(workspace, prune):
    workspace.pipeline.write([RawSpan(run="a" * 32, id="1" * 16, kind="other", name="GET /healthz")])
    assert prune(days=7) == Pruned(other_traces=1)
