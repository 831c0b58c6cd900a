"""Cases of runs that have no code."""

import gzip
import json
import re
from pathlib import Path

import pytest

from backtrail.evals.files import read_suite
from backtrail.llm.messages import read_reply
from tests.model_server import ModelServer, Say

CALL = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"email": "ola@firma.pl"}'}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where is my parcel?"},
    {"role": "assistant", "content": "Your address?"},
    {"role": "user", "content": "ola@firma.pl"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": '{"status": "shipped"}'},
    {"role": "assistant", "content": "It has shipped."},
]


@pytest.fixture
def case(cli):
    Path("chat.json").write_text(json.dumps({"messages": MESSAGES}))
    cli("import", "chat.json")
    return Path(cli("eval", "add", "last", "--json")["cases"][0]["file"])


def test_a_model_is_led_through_the_conversation(case, cli):
    def look_up(body):
        return Say(calls=[("find", {"email": body["messages"][-1]["content"]})])

    Path("new.txt").write_text("Be kind.")
    with ModelServer("Which email?", look_up, "It has shipped.", "Email?", "No idea.") as server:
        live = ("eval", "run", "--model", "m", "--base-url", server.url, "--json")
        assert cli(*live, "--prompt", "new.txt")["passed"] == 1
        [failed] = cli(*live, status=1)["cases"]

    last = server.requests[2]
    assert [message["content"] for message in last["messages"]][::5] == ["Be kind.", '{"status":"shipped"}']
    assert last["tools"][0]["function"]["name"] == "find"
    assert "firma.pl" not in str(server.requests)
    assert [why.partition(":")[0] for why in failed["why"]] == ["tools", "exact"]


def test_a_case_that_tested_nothing_is_skipped(case, cli, script):
    Path("app.py").write_text("raise SystemExit")
    result = cli("eval", "run", "--app", "app:go", "--junit", "report.xml", "--json", status=1)
    assert (result["passed"], result["failed"], result["skipped"]) == (0, 0, 1)
    assert "--app was not run" in result["cases"][0]["notes"][0]
    assert "<skipped" in Path("report.xml").read_text()
    assert "1 skipped" in script("import pytest; pytest.main(['evals', '-p', 'no:cacheprovider'])").stdout


def test_a_prompt_with_a_placeholder_is_not_sent(case, cli, model_server):
    Path("new.txt").write_text("Answer from {context}.")
    live = ("--model", "m", "--base-url", model_server.url, "--prompt", "new.txt")
    [result] = cli("eval", "run", *live, "--json", status=1)["cases"]
    assert (result["skipped"], model_server.requests) == (True, [])
    assert "{context}" in result["why"][0]


def test_airline_runs_make_cases_that_pass_and_name_nobody(shared, cli, model_server):
    runs = json.loads(gzip.decompress((shared / "chats/tau-airline/gpt-4o-airline.json.gz").read_bytes()))[
        ::10
    ]
    Path("runs.json").write_text(json.dumps(runs))
    ids = cli("import", "runs.json", "--json")["runs"]
    cases = cli("eval", "add", *ids, "--json")["cases"]

    replies = (read_reply(turn.reply) for each in read_suite(Path("evals")).cases for turn in each.case.model)
    model_server.script = [
        Say(each.text, [(call.name, call.arguments) for call in each.calls]) for each in replies
    ]
    live = ("--model", "m", "--base-url", model_server.url, "--jobs", "1")
    assert cli("eval", "run", *live, "--json")["passed"] == len(runs)
    for run, made in zip(runs, cases, strict=True):
        private = re.findall(
            r'(?:first_name|last_name|email|dob|address1)\\": ?\\"([^\\]+)', json.dumps(run["traj"])
        )
        text = Path(made["file"]).read_text()
        assert [each for each in private if re.search(rf"(?<![A-Za-z]){each}(?![A-Za-z])", text)] == []
