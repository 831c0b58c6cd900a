"""Each recorded turn's context, given to a model on loopback."""

import gzip
import json

import pytest

from backtrail.errors import BacktrailError
from backtrail.llm.requests import chat_body
from backtrail.replay.recording import Experiment
from backtrail.replay.replaying import replay
from tests.model_server import Say

CHAT = [
    {"role": "user", "content": "Where is ZAM-1? I am anna@example.com"},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {"n": 1}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "shipped"}]},
    {"role": "assistant", "content": "It has shipped."},
]


def as_said(message):
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return Say(message["content"] or "", [(call["name"], json.loads(call["arguments"])) for call in calls])


def test_all_airline_runs_are_the_same_until_the_model_answers_otherwise(
    shared, cli, workspace, model_server
):
    [file] = (shared / "chats" / "tau-airline").glob("*.json.gz")
    chats = [record["traj"] for record in json.loads(gzip.decompress(file.read_bytes()))]
    runs = cli("import", file, "--json")["runs"]
    experiment = Experiment(model="gpt-4o", base_url=model_server.url)
    assert len(runs) == len(chats) == 200

    for place, (run, chat) in enumerate(zip(runs, chats, strict=True)):
        turns = [at for at, message in enumerate(chat) if message["role"] == "assistant"]
        model_server.script, model_server.requests = [as_said(chat[at]) for at in turns], []
        assert replay(workspace, run, experiment).result == "same"
        assert [request["messages"] for request in model_server.requests] == [chat[:at] for at in turns]

        if place % 20 == 0:
            odd = place % len(turns)
            model_server.script = [as_said(chat[at]) for at in turns]
            model_server.script[odd] = Say(calls=[("cancel_reservation", {"reservation_id": "X"})])
            found = replay(workspace, run, experiment)
            assert [step.turn for step in found.steps if step.result == "different"] == [odd + 1]


@pytest.fixture
def imported(cli, tmp_path):
    tools = [{"name": "look", "description": "Finds it.", "input_schema": {"type": "object"}}]
    (tmp_path / "chat.json").write_text(json.dumps({"system": "Be long.", "tools": tools, "messages": CHAT}))
    cli("import", "chat.json")


def test_the_command_reports_progress_cost_and_masked_decisions(imported, cli, model_server, tmp_path):
    (tmp_path / "short.txt").write_text("Be short.")
    model_server.script = [Say("Wait.", [("look", {"n": 1})]), "Sent to anna@example.com."]
    options = ("--model", "gpt-4o", "--base-url", model_server.url, "--prompt", "short.txt")
    done = cli("replay", "last", *options, status=1)

    assert done.stdout.startswith('1 turn  same\n2 turn  different\n    answers "Sent to <email:')
    assert "cost: $0.0009" in done.stdout and "turn 2 of 2" in done.stderr
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"n":1}'}}
    assert model_server.requests[1]["messages"] == [
        {"role": "system", "content": "Be short."},
        CHAT[0],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "shipped"},
    ]
    assert model_server.requests[1]["tools"][0]["function"]["description"] == "Finds it."


def test_what_is_missing_is_named(imported, workspace, model_server, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    model_server.script = [Say("no such model", status=404)]
    for experiment, app, cure in (
        (Experiment(), None, "--app MODULE:FUNCTION"),
        (Experiment(), "agent:main", "did not pass through Backtrail"),
        (Experiment(model="m"), None, "Say where the model is"),
        (Experiment(model="m", base_url="localhost"), None, "is no address"),
        (Experiment(base_url=model_server.url), None, "Name one with --model"),
        (Experiment(model="m", base_url=model_server.url), None, "status 404.*no such model"),
    ):
        with pytest.raises(BacktrailError, match=cure):
            replay(workspace, "last", experiment, app=app)


def test_a_failure_at_a_later_turn_keeps_the_earlier_ones(imported, workspace, model_server):
    model_server.script = [Say(calls=[("look", {"n": 1})]), Say("context too long", status=400)]
    found = replay(workspace, "last", Experiment(model="m", base_url=model_server.url))
    assert (found.result, [step.result for step in found.steps]) == ("diverged", ["same", "not reached"])
    assert "context too long" in found.divergence.what and found.causes == []


def test_the_items_of_a_responses_turn_become_one_message():
    calls = [{"type": "function_call", "call_id": n, "name": "look", "arguments": "{}"} for n in "ab"]
    outputs = [{"type": "function_call_output", "call_id": n, "output": "ok"} for n in "b?"]
    body = chat_body(
        [CHAT[0], {"type": "reasoning", "summary": []}, *calls, *outputs], {"instructions": "Go."}
    )
    assert [message["role"] for message in body["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
    ]
    assert [call["id"] for call in body["messages"][2]["tool_calls"]] == ["a", "b"]
    assert [message["tool_call_id"] for message in body["messages"][3:]] == ["b", "a"]
