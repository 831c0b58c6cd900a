"""Feedback from Python and from the command line."""

import time
import uuid
from datetime import timedelta

import pytest
import time_machine

import backtrail
from backtrail.api.feedback import add_feedback, open_reports
from backtrail.api.inbox import inbox
from backtrail.api.retention import prune
from backtrail.api.runs import find_run
from backtrail.api.triage import triage
from backtrail.errors import BacktrailError, NotFound
from backtrail.sdk import guard
from backtrail.trace.times import now
from tests.server.pages.shop import EMAIL, HOSTILE, answer
from tests.store.samples import batch_of, run_id, run_spans


@pytest.fixture
def wrong_run():
    for n in range(9):
        answer(f"Question {n}")
    run = answer("How many orders?", version="2")
    backtrail.feedback(run.id, "wrong", "I have three")
    assert backtrail.flush(30)
    return run.id


def test_wrong_makes_a_run_failed_and_right_does_not(recorded):
    wrong, right = answer("One"), answer("Two")
    backtrail.feedback(str(uuid.UUID(wrong.id)).upper(), "wrong")
    backtrail.feedback(right.id, "right", "Thanks")
    assert recorded(wrong.id).run.failed
    assert not recorded(right.id).run.failed
    assert [report.comment for report in recorded(right.id).feedback] == ["Thanks"]


def test_a_comment_is_masked_with_what_its_run_knows(recorded, stored_bytes):
    with backtrail.run("shop"):
        backtrail.sensitive("Blue Heron")
        backtrail.feedback(comment=f"Blue Heron is not me. Write to {EMAIL}")
    assert "is not me. Write to <email:" in recorded().feedback[0].comment
    assert EMAIL.encode() not in stored_bytes()
    assert b"Blue Heron" not in stored_bytes()


def test_feedback_may_arrive_before_its_run(workspace):
    add_feedback(workspace, run_id(1))
    assert inbox(workspace).open[0].name is None
    workspace.store.write(batch_of(run_spans(1)))
    assert find_run(workspace, run_id(1)).summary.failed
    assert inbox(workspace).open[0].agent == "support"


@pytest.mark.parametrize("arguments", [("no id", "wrong"), (run_id(1), "maybe"), (None, "wrong")])
def test_a_bad_call_is_warned_of_and_never_raises(arguments, monkeypatch, workspace):
    monkeypatch.setattr(guard, "on_error", (warned := []).append)
    backtrail.feedback(*arguments)
    assert backtrail.flush(30)
    assert [type(error) for error in warned] == [BacktrailError]
    assert workspace.store.feedback() == []


def test_feedback_neither_raises_nor_waits_on_a_broken_store(data_dir, workspace):
    data_dir.mkdir()
    (data_dir / "traces.db").mkdir()
    backtrail.feedback(run_id(1), "wrong")
    assert not backtrail.flush(0.3)
    (data_dir / "traces.db").rmdir()
    assert backtrail.flush(30)
    assert len(workspace.store.feedback()) == 1


def test_there_is_no_link_outside_a_run_or_while_disabled():
    assert backtrail.feedback_url() is None
    backtrail.configure(public_url="https://traces.example.com/")
    assert backtrail.feedback_url(run_id(1)).startswith(f"https://traces.example.com/report/{run_id(1)}/")
    backtrail.configure(disabled=True)
    assert answer("Hello").link is None


def test_triage_takes_the_proposal_and_measures_from_the_first_opening(wrong_run, workspace, recorded):
    with time_machine.travel(time.time(), tick=False) as clock:
        open_reports(workspace, wrong_run)
        clock.shift(5)
        open_reports(workspace, wrong_run)
        clock.shift(3)
        [report] = triage(workspace, wrong_run, action="Tool fix")
        clock.shift(60)
        [corrected] = triage(workspace, wrong_run, "stale  cache", span="fetch")
    names = {span.id: span.name for span in recorded(wrong_run).spans}
    assert (report.cause, names[report.span], report.action) == ("tool_argument", "list_orders", "tool_fix")
    assert (corrected.cause, names[corrected.span], corrected.action) == ("stale cache", "fetch", "tool_fix")
    found = inbox(workspace)
    assert (found.open_count, found.median_seconds_to_cause) == (0, 8)
    assert (found.months[0].causes, found.months[0].actions) == ({"stale cache": 1}, {"tool_fix": 1})


def test_a_bad_triage_changes_nothing(wrong_run, workspace):
    for bad in ({"action": "shrug"}, {"span": "no_such_tool"}, {"cause": "x" * 61}):
        with pytest.raises(BacktrailError):
            triage(workspace, wrong_run, **bad)
    unreported = answer("Fine")
    assert backtrail.flush(30)
    with pytest.raises(NotFound, match="feedback add"):
        triage(workspace, unreported.id, "model")
    assert (inbox(workspace).open_count, inbox(workspace).closed_count) == (1, 0)


def test_an_open_report_holds_the_vault_until_triage_and_14_days_at_most(wrong_run, workspace):
    forgotten = answer("Nobody triages this one").id
    backtrail.feedback(forgotten)
    assert backtrail.flush(30)

    def vaults_after(days):
        prune(workspace, (now() + timedelta(days=days)).isoformat())
        return [find_run(workspace, run).vault for run in (wrong_run, forgotten)]

    assert vaults_after(5) == [True, True]
    triage(workspace, wrong_run)
    assert vaults_after(5) == [False, True]
    assert vaults_after(15) == [False, False]


def test_the_inbox_has_the_oldest_open_first_and_the_newest_closed(workspace):
    for number in range(1, 6):
        add_feedback(workspace, run_id(number), "wrong" if number % 2 else "right")
    found = inbox(workspace, limit=2)
    assert [report.run for report in found.open + found.closed] == [run_id(n) for n in (1, 3, 4, 2)]
    assert [report.run for report in inbox(workspace, limit=2, skip=2).open] == [run_id(5)]


def test_the_commands_go_from_a_report_to_its_cause(wrong_run, cli):
    assert "either --wrong or --right" in cli("feedback", "add", "last", status=2).stderr
    cli("feedback", "add", "last", "--wrong", "--comment", HOSTILE)
    opened = cli("feedback", "open", "last-failed").stdout
    assert "Proposed cause: tool_argument, at list_orders: limit is 1" in opened
    assert "=cmd()" in opened and "\x1b" not in opened
    cli("feedback", "triage", wrong_run[:8], "--cause", "tool_argument", "--action", "eval_case")
    reports = cli("feedback", "list", "--json")
    assert [(each["run"], each["action"]) for each in reports] == [(wrong_run, "eval_case")] * 2
    assert all(each["seconds_to_cause"] > 0 for each in reports)
