"""A conversation holds each message that was said, once, however the run came in."""

import gzip
import json
import re

import pytest

import backtrail
from backtrail.api.analysis import compare
from backtrail.api.audit import audit_list
from backtrail.api.conversations import conversation
from backtrail.api.retention import forget
from backtrail.api.vault import reveal
from backtrail.api.whole_values import whole_value
from backtrail.errors import BacktrailError, Expired
from backtrail.ingest.otlp.requests import read_logs, read_traces
from backtrail.llm.messages import parse_embedded_json
from backtrail.privacy.pseudonyms import PSEUDONYM
from backtrail.render.conversation import conversation_of, last_said
from tests.ingest.reading import import_bytes, import_json, otlp_span, receive, tree

EMAIL = "maria.lopez@example.com"
CALL = {"id": "c1", "type": "function", "function": {"name": "cancel", "arguments": '{"order": "A-1"}'}}


def user(text):
    return {"role": "user", "content": text}


def agent(text, **more):
    return {"role": "assistant", "content": text, **more}


@backtrail.model
def ask(messages, reply):
    return reply


def said(workspace, run="last"):
    assert backtrail.flush(30)
    return [(line.role, line.text) for line in conversation(workspace, run)]


def is_masked_form(shown, source):
    literals = PSEUDONYM.split(shown)[:: PSEUDONYM.groups + 1]
    return bool(re.fullmatch(".+?".join(map(re.escape, literals)), source, re.DOTALL))


def compact(value):
    return value if type(value) is str else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def test_every_airline_conversation_is_its_source_messages(shared, workspace):
    (file,) = (shared / "chats" / "tau-airline").glob("*.json.gz")
    content = gzip.decompress(file.read_bytes())
    chats, runs = json.loads(content), import_bytes(workspace, content).runs
    assert len(chats) == len(runs) == 200
    for chat, run in zip(chats, runs, strict=True):
        lines, calls = iter(conversation(workspace, run)), []
        for message in chat["traj"]:
            role, text = message["role"], message["content"]
            calls += message.get("tool_calls") or ()
            if role == "system" or (role == "assistant" and not text):
                continue
            line = next(lines)
            assert line.role == role.replace("assistant", "agent")
            if role == "tool":
                call = calls.pop(0)["function"]
                assert line.tool == call["name"]
                assert is_masked_form(compact(line.arguments), compact(json.loads(call["arguments"])))
                assert (
                    "…" in line.text
                    if line.cut
                    else is_masked_form(line.text, compact(parse_embedded_json(text)))
                )
            elif line.cut:
                assert message["tool_calls"] and line.text.endswith("…")
                assert is_masked_form(line.text.rstrip(" …") + "<name:0123456789>", text.strip())
            else:
                assert is_masked_form(line.text.strip(), text.strip())
        assert next(lines, None) is None


MESSAGES = [
    user("Cancel A-1."),
    user("Quickly, please."),
    agent(None, tool_calls=[CALL]),
    {"role": "tool", "tool_call_id": "c1", "content": "pending"},
    user("Wait, do not cancel it after all"),
    agent("Are you sure?"),
    user("yes"),
    agent("Are you sure?"),
    user("yes"),
    agent("It stays."),
]
EXPECTED = [
    (each["role"].replace("assistant", "agent"), each["content"]) for each in MESSAGES if each["content"]
]
TURNS = [place for place, each in enumerate(MESSAGES) if each["role"] == "assistant"]


def test_no_message_is_lost_in_a_transcript(workspace):
    (run,) = import_json(workspace, {"messages": [*MESSAGES, user("Get me a supervisor. " * 50)]}).runs
    assert said(workspace, run) == [*EXPECTED, ("user", "Get me a supervisor. " * 50)]
    assert last_said(tree(workspace, run)).role == "user"


def test_no_message_is_lost_through_the_sdk(workspace):
    with backtrail.run("chat") as run:
        run.input = "Cancel A-1."
        for place in TURNS:
            ask(messages=MESSAGES[:place], reply=MESSAGES[place])
        run.output = {"answer": "It stays."}
    assert said(workspace) == EXPECTED


@pytest.mark.parametrize("step", [1, -1])
def test_no_message_is_lost_over_otlp_in_any_order(workspace, step):
    receive(workspace, otlp_span(1, {"gen_ai.operation.name": "invoke_agent"}))
    for place in TURNS[::step]:
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.input.messages": json.dumps(MESSAGES[:place]),
            "gen_ai.output.messages": json.dumps([MESSAGES[place]]),
        }
        receive(workspace, otlp_span(place, attributes))
    assert said(workspace) == EXPECTED


@pytest.mark.parametrize("length", [1, 2000])
def test_an_agents_history_shows_as_its_last_turn_and_opens_whole(workspace, length):
    history = [user(f"I am {EMAIL}. " + "Hello. " * length), agent("Hello."), user("Cancel A-1.")]
    given, made = {"messages": history}, {"messages": [*history, agent("It is cancelled.")]}
    values = {"input.value": json.dumps(given), "output.value": json.dumps(made)}
    inner = {"openinference.span.kind": "AGENT"}
    run = receive(
        workspace,
        otlp_span(1, {"openinference.span.kind": "AGENT", **values}),
        otlp_span(2, inner | values, name="plan"),
    )
    assert said(workspace) == [("user", "Cancel A-1."), ("agent", "It is cancelled.")]
    assert run.question == "Cancel A-1."
    assert [(each.input, each.output) for each in reveal(workspace, run.id)] == [(given, made)] * 2
    masked = json.dumps(whole_value(workspace, run.id, "plan", "input").value)
    assert "I am <email:" in masked and EMAIL not in masked
    assert forget(workspace, EMAIL).runs == [run.id]


@pytest.mark.parametrize(("reason", "shown"), [("length", "CUT OFF"), ("content_filter", "REFUSED")])
def test_a_list_says_when_the_last_reply_was_not_a_whole_answer(workspace, cli, reason, shown):
    for reasons in ((reason, "stop"), ("stop", reason)):
        with backtrail.run("chat"):
            for each in reasons:
                reply = {"choices": [{"message": agent("It is"), "finish_reason": each}]}
                ask(messages=[user("Well?")], reply=reply)
    assert backtrail.flush(30)
    assert re.findall(f"{shown}|answered", cli("runs").stdout) == [shown, "answered"]


def test_a_message_beside_a_tool_result_before_a_prefill_or_after_a_canned_reply_shows(workspace):
    use = {"type": "tool_use", "id": "t1", "name": "cancel", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "pending"}
    history = [
        user("Cancel it."),
        agent([use]),
        user([result, {"type": "text", "text": "Wait!"}]),
        agent("Fine."),
    ]
    with backtrail.run("chat"):
        ask(messages=history[:1], reply=history[1])
        ask(messages=history[:3], reply=history[3])
        ask(
            messages=[*history, user("Hello?"), agent("One moment."), user("Well?"), agent("So")],
            reply="it stays.",
        )
    texts = ["Cancel it.", "pending", "Wait!", "Fine.", "Hello?", "One moment.", "Well?", "it stays."]
    assert [text for _, text in said(workspace)] == texts


def test_a_question_shows_once_though_a_prompt_wraps_it_and_two_agents_hear_it(workspace):
    @backtrail.run("rag")
    def wrapped(question, tenant):
        return ask(messages=[user(f"Context: the rules.\nQuestion: {question}")], reply="No.")

    wrapped("May I bring a cat?", "t-1")
    assert said(workspace) == [("user", "May I bring a cat?"), ("agent", "No.")]
    with backtrail.run("routed"):
        for system, reply in (("Route it.", "billing"), ("You bill.", "Paid.")):
            ask(messages=[{"role": "system", "content": system}, user("Did I pay?")], reply=reply)
    assert said(workspace) == [("user", "Did I pay?"), ("agent", "billing"), ("agent", "Paid.")]


@pytest.mark.parametrize("question", ["yes", "May I bring a cat?", "Please read this. " * 600], ids=len)
@pytest.mark.parametrize("pages", [1, 1000])
def test_a_retrieval_prompt_gives_way_to_a_question_of_any_length(workspace, question, pages):
    rules = "Cats may fly. " * pages
    with backtrail.run("rag") as run:
        run.input = question
        backtrail.tool(lambda: [{"id": "kb-1", "text": rules}], name="search")()
        ask(messages=[user(f"Context: {rules}\nQuestion: {question}")], reply="Yes.")
    lines = said(workspace)
    assert [role for role, _ in lines] == ["user", "tool", "agent"]
    assert lines[0][1][:100] == question[:100]


def test_a_setting_in_the_input_does_not_hide_a_message_with_that_word(workspace):
    with backtrail.run("chat") as run:
        run.input = {"mode": "chat"}
        ask(messages=[user("Can we chat")], reply="Yes.")
    assert said(workspace) == [("user", "Can we chat"), ("agent", "Yes.")]


def test_a_session_that_resends_its_history_shows_and_stores_each_message_once(workspace, cli):
    history, runs = [], []
    for question, reply in (
        ("First question", "One."),
        ("Anyone there", None),
        ("yes", "Two."),
        ("yes", "Three."),
    ):
        history.append(user(question))
        with backtrail.run("chat", session="s/1") as run:
            run.input = {"messages": history}
            if reply:
                history.append(agent(ask(messages=history, reply=reply)))
            run.output = {"messages": history} if reply else None
        runs.append(run.id)
    assert said(workspace, runs[1]) == [
        (each["role"].replace("assistant", "agent"), each["content"]) for each in history
    ]
    assert said(workspace, "s/1") == said(workspace, runs[1])
    assert "First question" not in str(workspace.store.spans(runs[-1]))
    lines = cli("conversation", runs[0], "--json")
    assert [line["run"] for line in lines][:3] == [runs[0], runs[0], runs[1]] and not any(
        line["cut"] for line in lines
    )
    assert re.search(r"user +yes\nagent +Three\.", cli("conversation", "last").stdout)
    with backtrail.connect() as connection:
        assert len(connection.conversation("last")) == len(history)


@pytest.mark.parametrize(
    "capture",
    [
        "langgraph-openinference",
        "openai-agents-openinference",
        "otel-openai-v2-logs",
        "pydantic-ai",
        "vercel-ai",
    ],
)
def test_a_frameworks_capture_is_one_question_and_one_answer(shared, workspace, capture):
    for request in json.loads((shared / "otlp" / capture / "expected.json").read_text())["requests"]:
        body = (shared / "otlp" / capture / request["file"]).read_bytes()
        read = read_logs if request["path"] == "/v1/logs" else read_traces
        workspace.pipeline.write(read(body, json="json" in request["file"]).spans)
    roles = [role for role, _ in said(workspace)]
    assert (roles[0], roles.count("user"), roles[-2:]) == ("user", 1, ["tool", "agent"])


def long_run(verdict, length=9000):
    question, answer = (
        f"{'word ' * (length // 5)}Write to {EMAIL}.",
        f"{'word ' * (length // 5)}It is {verdict}.",
    )
    with backtrail.run("long") as run:
        backtrail.tool(lambda ticket: {"ticket": ticket}, name="file", mask="ticket")("purple-otter")
        system = {"role": "system", "content": f"Be kind to {EMAIL} and purple-otter."}
        ask(messages=[system, user(question)], reply=answer)
    assert backtrail.flush(30)
    return run.id, question, answer


def test_what_is_cut_opens_whole_masked_or_raw_and_is_audited(workspace, prune):
    run, question, answer = long_run("approved")
    _, asked, answered = conversation(workspace, run)
    assert [(len(line.text), line.cut, line.text[-1]) for line in (asked, answered)] == [
        (8000, True, "…")
    ] * 2
    masked = whole_value(workspace, run, asked.span, asked.part).value
    assert EMAIL not in masked and is_masked_form(masked, question)
    assert whole_value(workspace, run, asked.span, asked.part, raw=True).value == question
    assert whole_value(workspace, run, answered.span, answered.part).value == answer
    assert re.fullmatch(
        r"Be kind to <email:\w+> and <\w+:\w+>\.", whole_value(workspace, run, asked.span, "system").value
    )
    assert str(audit_list(workspace)).count("masked view") == 3
    with pytest.raises(BacktrailError, match="one of its parts"):
        whole_value(workspace, run, asked.span, "everything")
    prune(days=6)
    with pytest.raises(Expired):
        whole_value(workspace, run, asked.span, asked.part)


@pytest.mark.parametrize(("length", "what"), [(600, "denied. (was …"), (9000, "differs beyond its preview")])
def test_compare_sees_a_difference_anywhere_in_an_answer(workspace, length, what):
    approved, again, denied = (long_run(verdict, length)[0] for verdict in ("approved", "approved", "denied"))
    assert compare(workspace, approved, again).first_difference is None
    assert what in compare(workspace, approved, denied).first_difference.what


def test_an_export_keeps_the_conversation(workspace, cli, tmp_path, monkeypatch):
    run = long_run("approved")[0]
    before = conversation_of(tree(workspace, run))
    exported = cli("export", "--format", "otlp").stdout
    monkeypatch.setenv("BACKTRAIL_DIR", str(tmp_path / "other"))
    with backtrail.connect() as other:
        import_bytes(other.workspace, exported.encode())
        assert other.conversation(run) == before


def test_a_session_whose_id_starts_another_runs_id_is_not_taken_for_that_run(cli):
    with backtrail.run("support") as other:
        other.input = "This is someone else."
    with backtrail.run("support", session=other.id[:6]) as own:
        own.input = "Where is my order?"
    assert backtrail.flush(30)
    assert [line["run"] for line in cli("conversation", other.id[:6], "--json")] == [own.id]


EVENT, JSON_EVENT = "data: {}\n\n", 'data: {{"text": "{}"}}\n\n'


@pytest.mark.parametrize(
    ("frame", "sentences"),
    [("{}", 0), ("{}", 300), (EVENT, 0), (EVENT, 300), (JSON_EVENT, 0), (JSON_EVENT, 100)],
)
def test_a_stream_of_all_that_the_model_said_is_not_shown_again(workspace, frame, sentences):
    ending = " Its items go back to the warehouse." * sentences
    cancel = backtrail.tool(effect="read", name="cancel")(lambda order: "ok")

    @backtrail.run("support")
    def answer(question):
        history = [user(question)]
        history.append(ask(history, agent("Let me check.", tool_calls=[CALL])))
        yield from map(frame.format, ["Let me", " check."])
        history.append({"role": "tool", "tool_call_id": "c1", "content": cancel("A-1")})
        ask(history, agent("It is cancelled." + ending))
        yield from map(frame.format, re.findall(r" ?\S+", "It is cancelled." + ending))

    list(answer("Cancel my order"))
    answers = [text[:16] for role, text in said(workspace) if role == "agent"]
    assert answers == ["Let me check.", "It is cancelled."]


@pytest.mark.parametrize(("words", "cut"), [(3, False), (600, True)])
def test_an_answer_in_server_sent_events_is_shown_as_its_text(workspace, words, cut):
    answer = backtrail.run("support")(lambda question: (yield from [JSON_EVENT.format("no ")] * words))
    list(answer("Is it late?"))
    assert said(workspace)[-1] == ("agent", "no " * words + "…" * cut)
    assert conversation(workspace, "last")[-1].cut is cut


def test_a_list_of_ids_is_not_joined_like_a_stream(workspace):
    backtrail.run("support")(lambda question: ["A-1", "A-2"])("Which orders are late?")
    assert said(workspace)[-1] == ("agent", '["A-1","A-2"]')
