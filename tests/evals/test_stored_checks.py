"""`[[checks]]`, applied to stored runs by the command and by a server."""

import json
import time

import pytest

import backtrail
from backtrail.api.problems import problems
from backtrail.errors import BacktrailError
from backtrail.evals.stored_checks import read_checks
from backtrail.evals.stored_runs import check_past_runs
from backtrail.settings import load_settings
from backtrail.workspace import Workspace
from tests.model_server import ModelServer, Say
from tests.serving import Server
from tests.waiting import until

POLITE = '[[checks]]\nname = "polite"\nwhere = "agent:support"\ncontains = "please"\n'


@backtrail.tool
def order_status(order):
    return {"notes": "filler " * 200, "status": "shipped", "email": "anna@example.com"}


def answered(answer, agent="support"):
    @backtrail.run(agent)
    def respond(question):
        order_status("ZAM-1")
        runs.append(backtrail.run_id())
        return answer

    runs = []
    respond("Where is it?")
    assert backtrail.flush(30)
    return runs[0]


@pytest.fixture
def check(tmp_path):
    def with_settings(text):
        (tmp_path / "backtrail.toml").write_text(text)
        with Workspace(load_settings()) as workspace:
            totals = check_past_runs(workspace, None, None, None)
        return totals.checked, totals.failed, totals.unknown

    return with_settings


def test_a_failed_check_is_a_score_and_a_problem_and_keeps_its_run(check, recorded, workspace, cli):
    good, bad = answered("word " * 3000 + "please"), answered("No, anna@example.com.")
    answered("No.", "other")
    sampling = "[retention]\nsample_rate = 0\nkeep_first_per_day = 0\n"
    assert check(POLITE + sampling) == check(POLITE + sampling) == (2, 1, 0)
    assert (recorded(good).run.scores, recorded(bad).run.scores) == ({"polite": 1}, {"polite": 0})
    assert [each.title for each in problems(workspace)] == ["The check polite failed"]
    assert 'check polite failed: contains: "please", got "No, <email:' in cli("show", bad).stdout.replace(
        "\n  ", " "
    )
    cli("prune", "--now", time.strftime("%Y-%m-%d", time.gmtime(time.time() + 7 * 86400)))
    assert recorded(good).gone and not recorded(bad).gone
    assert cli("check", "--json", status=1).items() >= {"checked": 1, "failed": 1, "skipped": 2}.items()
    cli("forget", "anna@example.com", "--yes")
    assert [each.comment for each in recorded(bad).assessments] == [None]


def test_a_reason_is_masked_again_when_its_session_learns_a_value(check, recorded):
    @backtrail.run("support", session="s")
    def respond(secret):
        backtrail.sensitive(secret)
        return "Hello qwertzu."

    respond(None)
    first = recorded().run.id
    assert check(POLITE) == (1, 1, 0) and "qwertzu" in recorded(first).assessments[0].comment
    respond("qwertzu")
    assert "qwertzu" not in str(recorded(first))


@pytest.mark.parametrize(
    ("keys", "result"),
    [
        ('forbidden = ["order_*"]', (1, 1, 0)),
        ('tools = [{name = "order_status", arguments = {order = "ZAM-1"}}]', (1, 0, 0)),
        ('number = 12\npath = "total"', (1, 0, 0)),
        ('pattern = "total"\nnot = true', (1, 1, 0)),
        ('function = "builtins:bool"', (1, 0, 0)),
        ('function = "missing:check"\nnot = true', (0, 0, 1)),
        ('contains = "x"\nsample = 0', (0, 0, 0)),
    ],
)
def test_the_checks_of_eval_cases_apply(check, keys, result):
    answered({"total": 12})
    assert check(f'[[checks]]\nname = "it"\n{keys}') == result


def test_the_judge_sees_masked_replies_has_a_budget_and_gives_no_score_when_it_is_down(check, recorded):
    runs = [answered("It has shipped.") for _ in range(3)]
    with ModelServer(Say("down", status=400), '{"verdict": "FAIL", "reason": "made up"}') as judge:

        def settings(calls):
            model = f'[judge]\nmodel = "m"\nbase_url = "{judge.url}"\ndaily_calls = {calls}\n'
            return f'{model}[[checks]]\nname = "grounded"\njudge = "It rests on the replies."'

        assert check(settings(2)) == (1, 1, 2) and len(judge.requests) == 2
        assert [recorded(run).run.scores for run in runs] == [{}, {"grounded": 0}, {}]
        assert check(settings(10)) == (3, 3, 0) and len(judge.requests) == 4
    sent = json.dumps(judge.requests)
    assert "shipped" in json.loads(judge.requests[0]["messages"][1]["content"])["tool_calls"][0]["reply"]
    assert "<email:" in sent and "anna" not in sent


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "checks nothing"),
        ('contians = "x"', "unknown field `contians`"),
        ('pattern = "("', "regular expression"),
        ('contains = "x"\nwhere = "cost>much"', "takes a number"),
        ('judge = "Is it right?"', r"under \[judge\]"),
        ('contains = "x"\n[[checks]]\nname = "it"\ncontains = "y"', "same name"),
    ],
)
def test_a_wrong_check_is_named_with_its_fault(tmp_path, keys, message):
    (tmp_path / "backtrail.toml").write_text(f'[[checks]]\nname = "it"\n{keys}')
    with (
        Workspace(load_settings()) as workspace,
        pytest.raises(BacktrailError, match=f"check it .*{message}"),
    ):
        read_checks(workspace)


def test_a_server_checks_new_runs_and_the_pages_lead_to_the_reason(tmp_path, data_dir, recorded, cli):
    (tmp_path / "backtrail.toml").write_text(POLITE)
    past = answered("No.")
    with Server(data_dir) as server, server.client("reader") as client:
        until(lambda: "checks" in server.workspace().store.kv_items("new_runs"))
        new = answered("<script>No.</script>")
        until(lambda: recorded(new).run.scores)
        assert recorded(past).run.scores == {}
        [problem] = client.get("/api/problems").json()
        assert f'href="/problems/{problem["id"]}"' in client.get("/problems").text
        for page in (f"/problems/{problem['id']}", f"/runs/{new}"):
            assert "got &#34;&lt;script&gt;No." in client.get(page).text
        remote = server.remote("reader", tmp_path / "host")
        assert cli("check", "--json", status=1, env=remote)["failed"] == 2
        marked = client.post(
            f"/problems/{problem['id']}/state", data={"state": "resolved", "list": "sort=last"}
        )
        assert marked.headers["location"] == "/problems?sort=last"
        assert "No unresolved problem" in client.get("/problems").text
    assert "Traceback" not in server.log
