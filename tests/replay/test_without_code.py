"""Each recorded turn's context, given to a model on loopback."""

import gzip
import json

import anthropic
import openai
import pytest

import backtrail
from backtrail.errors import BacktrailError
from backtrail.llm.requests import chat_request, split_request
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
        (Experiment(model="m", base_url="localhost"), None, "not a valid address"),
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
    items = [CHAT[0], {"type": "reasoning", "summary": []}, *calls, *outputs]
    body = chat_request(*split_request(items, {"instructions": "Go."})).body
    assert [message["role"] for message in body["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
        "tool",
    ]
    assert [call["id"] for call in body["messages"][2]["tool_calls"]] == ["a", "b"]
    assert [message["tool_call_id"] for message in body["messages"][3:]] == ["b", "a"]


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
ASK = [{"role": "user", "content": "Where is it?"}]


@pytest.fixture
def client(model_server):
    return backtrail.wrap(openai.OpenAI(base_url=model_server.url, api_key="test"))


@pytest.fixture
def again(workspace, model_server):
    """Replay the last run without code. Returns the result and the requests that it sent."""

    def run(**experiment):
        assert backtrail.flush(30)
        model_server.requests = []
        found = replay(workspace, "last", Experiment(base_url=model_server.url, **experiment), no_code=True)
        return found, model_server.requests

    return run


def test_a_responses_run_keeps_its_history_and_options(client, again):
    tools = [{"type": "function", "name": "look", "parameters": SCHEMA, "strict": True}]
    with backtrail.run("chat"):
        first = client.responses.create(model="m", input="Hi.", instructions="Old.")
        client.responses.create(
            model="m",
            input="And?",
            instructions="New.",
            previous_response_id=first.id,
            tools=tools,
            tool_choice={"type": "function", "name": "look"},
            parallel_tool_calls=False,
            reasoning={"effort": "low"},
            text={"format": {"type": "json_schema", "name": "out", "schema": SCHEMA, "strict": True}},
        )
    found, (first, second) = again()
    assert (found.result, found.verdict, "tools" in first) == (
        "same",
        "none: the run repeats as recorded.",
        False,
    )
    assert [message["content"] for message in second.pop("messages")] == ["New.", "Hi.", "Hello.", "And?"]
    assert second == {
        "model": "m",
        "tools": [{"type": "function", "function": {"name": "look", "parameters": SCHEMA, "strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "look"}},
        "parallel_tool_calls": False,
        "reasoning_effort": "low",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "out", "schema": SCHEMA, "strict": True},
        },
    }


def test_anthropics_options_are_translated_and_what_is_lost_gives_no_verdict(model_server, again):
    client = backtrail.wrap(anthropic.Anthropic(base_url=model_server.origin, api_key="test"))
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    client.messages.create(
        model="m",
        max_tokens=2000,
        messages=[{"role": "user", "content": [picture]}],
        tools=[
            {"name": "look", "input_schema": {"type": "object"}},
            {"type": "web_search_20250305", "name": "web"},
        ],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 1024},
    )
    model_server.script = ["Goodbye."]
    found, [sent] = again(model="other")
    assert (sent["tool_choice"], sent["parallel_tool_calls"], sent["max_tokens"]) == ("required", False, 2000)
    assert sent["tools"][0]["function"]["parameters"] == {"type": "object", "properties": {}}
    assert sent["messages"][0]["content"][0]["image_url"]["url"] == "data:image/png;base64,AAAA"
    assert (found.result, found.causes) == ("different", [])
    assert "thinking, the tool web" in found.verdict


def test_a_history_that_only_the_provider_has_gives_no_verdict(client, again):
    client.responses.create(model="m", input="And?", previous_response_id="resp_of_another_run")
    assert "previous_response_id" in again(model="other")[0].verdict


def test_a_sub_agent_is_not_offered_its_parents_tools(client, again, model_server):
    model_server.script = [Say(calls=[("delegate", {"n": 1})]), "Done."]
    with backtrail.run("parent"):
        tools = [{"type": "function", "function": {"name": "delegate", "parameters": SCHEMA}}]
        client.chat.completions.create(model="m", messages=ASK, tools=tools)
        client.chat.completions.create(model="m", messages=[{"role": "system", "content": "Help."}, *ASK])
    assert ["tools" in each for each in again()[1]] == [True, False]


@pytest.mark.parametrize("has_file", [True, False])
def test_a_new_prompt_gets_the_retrieved_context_or_is_not_sent(has_file, client, again, tmp_path):
    (folder := tmp_path / "prompts" / "rag").mkdir(parents=True)
    (folder / "v2.txt").write_text('Sources: {context}\nReply as {{"a": 1}}.\n')
    (folder / "v3.txt").write_text("Be short.")
    if has_file:
        (folder / "v1.txt").write_text("Use this: {context}\n")
    with backtrail.run("rag"):
        document = backtrail.tool(lambda: "Returns are accepted for thirty days.", name="search")()
        system = backtrail.prompt("rag", "v1", text="Use this: {context}").format(context=document)
        client.chat.completions.create(model="m", messages=[{"role": "system", "content": system}, *ASK])
    found, sent = again(prompts=("v2",))
    if has_file:
        assert sent[0]["messages"][0]["content"] == f'Sources: {document}\nReply as {{"a": 1}}.'
    else:
        assert (sent, found.causes, "{context}" in found.verdict) == ([], [], True)
        assert again(prompts=("v3",))[1] == []
    with pytest.raises(BacktrailError, match="replaced nothing"):
        again(prompts=(f"other={folder / 'v3.txt'}",))


def test_busy_servers_are_waited_for_and_refused_sampling_is_left_out(client, again, model_server):
    client.chat.completions.create(model="m", messages=ASK, temperature=0.2, max_tokens=9)
    model_server.script = [
        *(Say("busy", status=status) for status in (429, 429, 429, 429, 500, 529)),
        "Hello.",
    ]
    found, sent = again(model="o3-mini")
    assert (found.result, found.notes) == ("same", ["o3-mini refuses temperature, so it was left out."])
    assert sent == [{"model": "o3-mini", "messages": ASK, "max_completion_tokens": 9}] * 7

    model_server.script = [Say("Unsupported parameter: 'temperature'", status=400), "Hello."]
    assert ["temperature" in each for each in again(model="my-deployment")[1]] == [True, False]
