"""One small run, written as each convention's specification says."""

import json

import pytest

from tests.ingest.reading import calls, otlp_span, receive, tree

ARGUMENTS = '{"order": "ZAM-1"}'
CALL = {"id": "c", "type": "function", "function": {"name": "find", "arguments": ARGUMENTS}}
USER = {"role": "user", "content": "Where?"}
HISTORY = [USER, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "id": "c", "content": "sent"}]
GENAI = {"gen_ai.request.model": "gpt-4o", "gen_ai.usage.input_tokens": 100, "gen_ai.usage.output_tokens": 10}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "find"}


def structured_genai():
    question = {"role": "user", "parts": [{"type": "text", "content": "Where?"}]}
    ask = {
        "role": "assistant",
        "parts": [{"type": "tool_call", "id": "c", "name": "find", "arguments": {"order": "ZAM-1"}}],
    }
    result = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": "sent"}]}
    details = (
        "gen_ai.client.inference.operation.details",
        {"gen_ai.input.messages": [question, ask, result]},
    )
    return [
        otlp_span(2, GENAI | {"gen_ai.input.messages": [question], "gen_ai.output.messages": [ask]}),
        otlp_span(4, GENAI, events=[details]),
    ]


def span_events():
    def event(message):
        return f"gen_ai.{message['role']}.message", {"gen_ai.event.content": json.dumps(message)}

    choice = ("gen_ai.choice", {"gen_ai.event.content": json.dumps({"message": {"tool_calls": [CALL]}})})
    return [
        otlp_span(2, GENAI, events=[event(USER), choice]),
        otlp_span(4, GENAI, events=map(event, HISTORY)),
    ]


def events_in_an_attribute():
    def listed(*events):
        return GENAI | {"events": json.dumps(events)}

    sent = [{"event.name": f"gen_ai.{message['role']}.message", **message} for message in HISTORY]
    choice = {"event.name": "gen_ai.choice", "message": HISTORY[1]}
    return [otlp_span(2, listed(sent[0], choice)), otlp_span(4, listed(*sent))]


def strands():
    use = json.dumps([{"toolUse": {"toolUseId": "c", "name": "find", "input": {"order": "ZAM-1"}}}])
    events = [
        ("gen_ai.tool.message", {"content": ARGUMENTS}),
        ("gen_ai.choice", {"message": '[{"text": "sent"}]'}),
    ]
    return [
        otlp_span(2, GENAI, events=[("gen_ai.choice", {"message": use})]),
        otlp_span(3, TOOL | {"gen_ai.tool.call.id": "c"}, events=events),
        otlp_span(4, GENAI),
    ]


def openllmetry():
    model = {
        "llm.request.type": "chat",
        "gen_ai.usage.prompt_tokens": 100,
        "gen_ai.usage.completion_tokens": 10,
    }
    model |= {
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.prompt.0.role": "user",
        "gen_ai.prompt.0.content": "Where?",
    }
    ask = {f"gen_ai.completion.0.tool_calls.0.{key}": value for key, value in CALL["function"].items()}
    tool = {"traceloop.span.kind": "tool", "traceloop.entity.name": "find", "traceloop.entity.output": "sent"}
    tool["traceloop.entity.input"] = f'{{"args": [], "kwargs": {ARGUMENTS}}}'
    return [otlp_span(2, model | ask), otlp_span(3, tool), otlp_span(4, model)]


def vercel():
    usage = {"ai.model.id": "gpt-4o", "ai.usage.promptTokens": 100, "ai.usage.completionTokens": 10}
    model = usage | {"ai.operationId": "ai.generateText.doGenerate", "ai.prompt.messages": json.dumps([USER])}
    asked = json.dumps([{"toolCallId": "c", "toolName": "find", "args": ARGUMENTS}])
    tool = {"ai.operationId": "ai.toolCall", "ai.toolCall.name": "find", "ai.toolCall.id": "c"}
    return [
        otlp_span(5, usage | {"ai.operationId": "ai.generateText"}),
        otlp_span(2, model | {"ai.response.toolCalls": asked}, parent=5),
        otlp_span(3, tool | {"ai.toolCall.args": ARGUMENTS, "ai.toolCall.result": '"sent"'}, parent=5),
        otlp_span(4, model | {"ai.response.text": "It is sent."}, parent=5),
    ]


def openinference_past_the_attribute_limit():
    model = {"openinference.span.kind": "LLM", "llm.model_name": "gpt-4o"}
    model |= {"llm.token_count.prompt": "100", "llm.token_count.completion": "10"}
    history = [*HISTORY[:2], {"role": "tool", "tool_call_id": "c", "content": "sent"}]
    cut = {"llm.input_messages.2.message.content": "sent", "input.value": json.dumps({"messages": history})}
    reply = {"output.value": json.dumps({"choices": [{"message": HISTORY[1]}]})}
    return [otlp_span(2, model | reply), otlp_span(4, model | cut)]


@pytest.mark.parametrize(
    "spans",
    [
        structured_genai,
        span_events,
        events_in_an_attribute,
        strands,
        openllmetry,
        vercel,
        openinference_past_the_attribute_limit,
    ],
)
def test_the_same_run_gives_the_same_figures(workspace, spans):
    run = receive(workspace, otlp_span(1), *spans())
    assert (run.steps, run.turns, run.tokens_in, run.tokens_out, run.models) == (2, 2, 200, 20, ["gpt-4o"])
    (call,) = calls(workspace)
    assert (call.name, call.turn, call.status, call.output.preview) == ("find", 1, "ok", "sent")
    assert json.loads(call.input.preview) == {"order": "ZAM-1"}


def test_an_embedding_is_no_turn_and_a_trace_of_web_requests_no_run(workspace):
    embedding = otlp_span(2, GENAI | {"gen_ai.operation.name": "embeddings"})
    assert receive(workspace, otlp_span(1, {"http.route": "/"}), embedding) is None
    assert receive(workspace, otlp_span(3, GENAI)).turns == 1


def test_an_input_count_that_leaves_the_cache_out(workspace):
    run = receive(workspace, otlp_span(1, GENAI | {"gen_ai.usage.cache_read_input_tokens": 900}))
    assert (run.tokens_in, run.tokens_cached, run.stop) == (1000, 900, "answered")


def test_backtrail_attributes(workspace):
    root = {"backtrail.agent": "refunds", "backtrail.trigger": "Schedule", "backtrail.brake": "loop"}
    run = receive(
        workspace,
        otlp_span(1, root | {"backtrail.tags.shop": "pl", "backtrail.efect": "write"}),
        otlp_span(2, GENAI | {"backtrail.prompt": "classify", "backtrail.prompt.version": 6}),
        otlp_span(
            3, TOOL | {"backtrail.effect": "irreversible", "backtrail.version": "3", "backtrail.retries": 2}
        ),
        otlp_span(
            4, {"backtrail.kind": "tool", "backtrail.rejection.kind": "denied"}, error="over the limit"
        ),
        resource={"service.version": "3f9c1e2", "backtrail.env": "prod"},
    )
    assert (run.agent, run.trigger, run.stop, run.version, run.env) == (
        "refunds",
        "schedule",
        "loop",
        "3f9c1e2",
        "prod",
    )
    assert (run.prompts, run.tags, run.irreversible, run.retries) == (["classify@6"], {"shop": "pl"}, 1, 2)
    sent, refused = calls(workspace)
    assert (sent.version, refused.rejection.kind, refused.rejection.reason) == (
        "3",
        "denied",
        "over the limit",
    )
    assert tree(workspace)[0].notes == {"backtrail.efect": "not understood: write"}


@pytest.mark.parametrize(
    ("exception", "message", "stop"),
    [
        ("agents.exceptions.MaxTurnsExceeded", "Max turns (3) exceeded", "turns"),
        ("GraphRecursionError", "Recursion limit of 25 reached", "turns"),
        ("UsageLimitExceeded", "Exceeded the total_tokens_limit of 100", "budget"),
        ("asyncio.CancelledError", "", "cancelled"),
        ("KeyError", "order", "error"),
    ],
)
def test_a_frameworks_limit_is_a_brake(workspace, exception, message, stop):
    raised = ("exception", {"exception.type": exception, "exception.message": message})
    assert receive(workspace, otlp_span(1, error="", events=[raised]), otlp_span(2, GENAI)).stop == stop


def test_nothing_personal_and_no_path_is_stored(workspace, stored_bytes):
    email = "anna.nowak@firma.pl"
    frame = 'File "/home/anna/app/agent.py", line 7, in find'
    stack = f"Traceback (most recent call last):\n  {frame}\nKeyError: {email}"
    raised = (
        "exception",
        {"exception.type": "KeyError", "exception.message": email, "exception.stacktrace": stack},
    )
    escaped = '{"to": "anna.nowak\\u0040firma.pl"}'
    receive(
        workspace,
        otlp_span(1, {email: "key", "url.full": "/?to=anna.nowak%40firma.pl", "user.id": email}, name=email),
        otlp_span(
            2,
            TOOL | {"gen_ai.tool.call.arguments": escaped, "gen_ai.tool.call.id": email},
            events=[raised],
            error=stack,
        ),
        otlp_span(3, {"long": "x" * 290 + " " + email}, error=f"{email}\n{stack}"),
        resource={"service.name": email, "service.version": email, "owner": email},
    )
    assert calls(workspace)[0].error.frames == ["agent:find:7"]
    assert [part for part in (b"anna.now", b"/home/anna") if part in stored_bytes()] == []


def inferred(kind, **attributes):
    return {"openinference.span.kind": kind} | {key.replace("__", "."): v for key, v in attributes.items()}


ASKING = {
    "llm.token_count.prompt": 100,
    "llm.input_messages.0.message.role": "user",
    "llm.input_messages.0.message.content": "Where?",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "find",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.arguments": ARGUMENTS,
}


@pytest.mark.parametrize(
    ("arguments", "error", "status"),
    [
        ("{}", "redacted", "rejected"),
        ('{"order": 7}', "redacted", "rejected"),
        ('{"order": ', "redacted", "rejected"),
        ('{"order": "ZAM-1", "copies": "2"}', "redacted", "error"),
        (ARGUMENTS, "redacted", "error"),
        ('{"order": 7}', "TimeoutError: so the tool ran", "error"),
    ],
)
def test_a_hidden_failure_is_a_rejection_if_the_schema_refuses_the_call(workspace, arguments, error, status):
    parameters = {"order": {"type": "string"}, "copies": {"type": "integer", "default": 1}}
    schema = json.dumps({"properties": parameters, "required": list(parameters)})
    receive(
        workspace,
        otlp_span(1, inferred("TOOL", tool__parameters=schema, input__value=arguments), error=error),
    )
    assert [call.status for call in calls(workspace)] == [status]


def test_a_model_classs_helper_is_no_turn_and_its_wrapper_shows_the_messages(workspace):
    dump = inferred("LLM", input__value='{"kwargs": {}}', output__value='{"raw": 1}')
    run = receive(
        workspace,
        otlp_span(1, inferred("CHAIN", input__value='{"init_state": {}}')),
        otlp_span(2, dump, name="OpenAI._prepare_chat_with_tools"),
        otlp_span(3, dump, name="OpenAILike.achat"),
        otlp_span(4, inferred("LLM") | ASKING, name="OpenAI.achat", parent=3),
    )
    assert (run.turns, run.tokens_in, run.question) == (1, 100, "Where?")


def test_a_call_refused_before_its_span_began_is_a_rejection(workspace):
    run = receive(
        workspace,
        otlp_span(1, inferred("AGENT")),
        otlp_span(2, inferred("CHAIN"), error="AgentToolCallError: Argument order is required"),
        otlp_span(3, inferred("LLM") | ASKING, parent=2),
    )
    assert (run.tool_calls, run.rejections, run.stop) == (1, 1, "answered")


def test_calls_that_only_the_numbered_completion_has_are_kept(workspace):
    said = {
        "gen_ai.output.messages": '[{"role": "assistant", "parts": []}]',
        "gen_ai.completion.0.function_call.name": "find",
    }
    assert receive(workspace, otlp_span(1, GENAI | said)).tool_calls == 1


def test_a_graphs_node_keeps_its_input_and_output(workspace):
    node = inferred("CHAIN") | {
        "metadata": json.dumps({"langgraph_node": "route"}),
        "input.value": json.dumps({"messages": HISTORY}),
        "output.value": json.dumps({"next": "refunds"}),
    }
    receive(workspace, otlp_span(1, inferred("AGENT")), otlp_span(2, node, name="route"))
    [step] = [span for span in tree(workspace) if span.name == "route"]
    assert (step.kind, step.output.data) == ("step", {"next": "refunds"})
    assert step.input.size > len(json.dumps(HISTORY)) / 2 and not step.input.not_kept
