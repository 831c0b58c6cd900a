"""Cases of runs that have no code."""

import gzip
import json
import re
from pathlib import Path

import pytest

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


def test_offline_it_says_that_no_agent_was_tested(case, cli):
    assert "only its own recorded replies" in cli("eval", "run").stdout
    case.write_text(case.read_text().replace("exact: It has shipped.", "exact: It is lost."))
    cli("eval", "run", status=1)


def test_airline_runs_make_cases_that_pass_and_name_nobody(shared, cli):
    runs = json.loads(gzip.decompress((shared / "chats/tau-airline/gpt-4o-airline.json.gz").read_bytes()))[
        ::10
    ]
    Path("runs.json").write_text(json.dumps(runs))
    ids = cli("import", "runs.json", "--json")["runs"]
    cases = cli("eval", "add", *ids, "--json")["cases"]

    assert cli("eval", "run", "--json")["passed"] == len(runs)
    for run, made in zip(runs, cases, strict=True):
        private = re.findall(
            r'(?:first_name|last_name|email|dob|address1)\\": ?\\"([^\\]+)', json.dumps(run["traj"])
        )
        text = Path(made["file"]).read_text()
        assert [each for each in private if re.search(rf"(?<![A-Za-z]){each}(?![A-Za-z])", text)] == []
