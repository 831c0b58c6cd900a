"""What other tracers' spans cost, and what happened in them."""

import json

import pytest

from backtrail.api.runs import show
from tests.ingest.reading import TRACE, calls, otlp_span, receive, tree

AGENT = otlp_span(1, {"gen_ai.operation.name": "invoke_agent"}, name="support")


def chat(number, model="gpt-4o", tokens_in=1000, tokens_out=500, **more):
    usage = {"gen_ai.usage.input_tokens": tokens_in, "gen_ai.usage.output_tokens": tokens_out}
    stated = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model}
    return otlp_span(number, stated | (usage if tokens_in else {}) | more)


def vercel(provider, model, metadata, **usage):
    return {
        "ai.operationId": "ai.streamText.doStream",
        "ai.model.provider": provider,
        "ai.model.id": model,
        "ai.response.providerMetadata": json.dumps(metadata),
    } | {f"ai.usage.{name}": number for name, number in usage.items()}


def whole(model, **response):
    return {"openinference.span.kind": "LLM", "llm.model_name": model, "output.value": json.dumps(response)}


CACHING = {"input_tokens": 100, "cache_creation_input_tokens": 50_000, "cache_read_input_tokens": 50_000}
ONE_HOUR = {"cache_creation_input_tokens": 100_000, "cache_creation": {"ephemeral_1h_input_tokens": 100_000}}
SONNET = "claude-sonnet-4-5"


@pytest.mark.parametrize(
    ("attributes", "cost"),
    [
        (
            vercel(
                "anthropic.messages",
                SONNET,
                {"anthropic": {"usage": CACHING | {"output_tokens": 1}}},
                inputTokens=100,
                outputTokens=60,
            ),
            0.2037,
        ),
        (
            vercel(
                "anthropic.messages",
                SONNET,
                {"anthropic": {"cacheCreationInputTokens": 50_000}},
                inputTokens=100,
                outputTokens=60,
                cachedInputTokens=50_000,
            ),
            0.2037,
        ),
        (
            vercel(
                "anthropic.messages",
                SONNET,
                {},
                inputTokens=100_100,
                outputTokens=60,
                cachedInputTokens=50_000,
                **{"inputTokenDetails.noCacheTokens": 100, "inputTokenDetails.cacheWriteTokens": 50_000},
            ),
            0.2037,
        ),
        (
            vercel(
                "xai.chat",
                "grok-4-0709",
                {},
                inputTokens=100,
                outputTokens=2000,
                reasoningTokens=20,
                totalTokens=2120,
            ),
            0.0306,
        ),
        (whole(SONNET, usage={"input_tokens": 10, "output_tokens": 20} | ONE_HOUR), 0.60033),
        (whole("gpt-4o", usage={"prompt_tokens": 10, "completion_tokens": 20}, service_tier="scale"), None),
        (
            whole(
                "gpt-4o",
                generations=[
                    [{"message": {"kwargs": {"usage_metadata": {"input_tokens": 9, "total_cost": 0}}}}]
                ],
            ),
            0,
        ),
    ],
)
def test_details_in_a_spans_attributes_are_priced(workspace, attributes, cost):
    assert receive(workspace, AGENT, otlp_span(2, attributes)).cost == (cost and pytest.approx(cost))


def test_the_servers_address_says_who_served_a_model(workspace):
    stated = {"gen_ai.provider.name": "openai", "server.address": "api.groq.com"}
    assert receive(workspace, AGENT, chat(2, "llama-3.3-70b-versatile", **stated)).cost == 0.000985


def test_one_call_without_usage_makes_the_totals_unknown(workspace):
    run = receive(workspace, AGENT, chat(2), chat(3, tokens_in=None))
    assert (run.turns, run.tokens_in, run.tokens_out, run.tokens_cached, run.cost) == (2, *[None] * 4)


def asking(number, name, arguments):
    call = "llm.output_messages.0.message.tool_calls.0.tool_call."
    reply = {
        "llm.output_messages.0.message.role": "assistant",
        f"{call}id": "c1",
        f"{call}function.name": name,
    }
    return otlp_span(
        number, {"openinference.span.kind": "LLM", f"{call}function.arguments": json.dumps(arguments)} | reply
    )


def test_a_call_with_long_arguments_is_kept(workspace):
    receive(workspace, AGENT, asking(2, "write_file", {"text": "word " * 2000}))
    assert [call.name for call in calls(workspace)] == ["write_file"]


@pytest.mark.parametrize("tool", ["transfer_to_billing_desk", "escalate"])
def test_a_handoff_counts_once_whatever_its_tool_is_called(workspace, tool):
    handoff = otlp_span(
        3, {"openinference.span.kind": "TOOL", "input.value": "triage"}, name="handoff to Billing Desk"
    )
    reply = {"llm.input_messages.0.message.role": "tool", "llm.input_messages.0.message.tool_call_id": "c1"}
    receive(
        workspace,
        AGENT,
        asking(2, tool, {}),
        handoff,
        otlp_span(4, {"openinference.span.kind": "LLM"} | reply),
    )
    assert [(call.name, call.turn) for call in calls(workspace)] == [(tool, 1)]


def test_a_search_that_the_provider_ran_is_a_tool_call_and_the_text_is_the_answer(workspace):
    output = [
        {
            "type": "web_search_call",
            "id": "w",
            "status": "completed",
            "action": {"type": "search", "query": "rain"},
        },
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "It rains."}]},
    ]
    receive(workspace, AGENT, otlp_span(2, whole("gpt-4o", object="response", output=output)))
    assert [(call.name, call.status, call.turn) for call in calls(workspace)] == [("web_search", "ok", 1)]
    assert [span.output.preview for span in tree(workspace) if span.kind == "model"] == ["It rains."]


@pytest.mark.parametrize("error", [None, "GraphInterrupt((Interrupt(value='approve?'),))"])
def test_a_pause_for_approval_is_no_error_and_no_write(workspace, error):
    tool = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "refund",
        "backtrail.effect": "write",
    }
    raised = [] if error else [("exception", {"exception.type": "langgraph.errors.GraphInterrupt"})]
    run = receive(workspace, AGENT, otlp_span(2, tool, events=raised, error=error))
    assert (run.tool_errors, run.writes, calls(workspace)[0].status) == (0, 0, "paused")


@pytest.mark.parametrize(("stated", "rule"), [("length", "cut_off"), ("content_filter", "model_refusal")])
def test_a_finish_reason_makes_a_suspect(workspace, stated, rule):
    receive(workspace, AGENT, chat(2, **{"gen_ai.response.finish_reasons": [stated]}))
    assert [suspect.rule for suspect in show(workspace, TRACE).suspects] == [rule]


@pytest.mark.parametrize(
    ("route", "agent"), [("POST /chat", "chat"), ("GET /v1/bots/{id}/ask", "v1-bots-ask"), ("POST", "agent")]
)
def test_a_web_request_gives_an_agent_name_that_needs_no_quoting(workspace, route, agent):
    run = receive(workspace, otlp_span(1, name=route, kind=2), chat(2))
    assert (run.agent, run.name[: len(agent) + 1]) == (agent, f"{agent}-")


@pytest.mark.parametrize(
    ("inputs", "question"), [(None, "Plan a trip."), ({"city": "Oslo"}, '{"city":"Oslo"}')]
)
def test_a_crews_question_is_its_inputs_or_its_first_task(workspace, inputs, question):
    crew = {"openinference.span.kind": "CHAIN", "crew_key": "k", "output.value": '{"raw": "Go north."}'}
    crew |= {"crew_tasks": '[{"description": "Plan a trip."}]'} | (
        {"input.value": json.dumps(inputs)} if inputs else {}
    )
    task = {"openinference.span.kind": "AGENT", "task_key": "t", "graph.node.id": "Planner"}
    task["input.value"] = json.dumps(
        {"agent": {"role": "Planner", "max_iter": 25}, "context": "", "tools": []}
    )
    turn = chat(3) | {"parentSpanId": f"{2:016x}"}
    run = receive(workspace, otlp_span(1, crew, name="Crew_1f-2e.kickoff"), otlp_span(2, task), turn)
    assert (run.agent, run.question, tree(workspace)[0].output.preview) == ("Planner", question, "Go north.")


OPENAI_USAGE = {
    "prompt_tokens": 1000,
    "completion_tokens": 50,
    "prompt_tokens_details": {"cached_tokens": 600},
}
CACHED = {"input_cached_tokens": 600, "output": 50}


@pytest.mark.parametrize(
    ("model", "usage", "expected"),
    [
        ("gpt-5", OPENAI_USAGE, (1000, 600, 50, 0.001075)),
        ("gpt-5", CACHED | {"input": 400, "output": 30, "output_reasoning": 20}, (1000, 600, 50, 0.001075)),
        ("gpt-5", CACHED | {"input": None}, (None, None, 50, None)),
        ("gpt-5", CACHED | {"input": float("nan"), "input_audio": 0}, (None, None, 50, None)),
        ("gpt-5", CACHED, (None, None, 50, None)),
        ("gpt-5", {"input": 400, "output": None, "output_reasoning": 20}, (400, None, None, None)),
        (
            "gpt-5",
            {"input": 1000, "input_priority": 400, "input_priority_cache_read": 600, "output": 50},
            (1000, 600, 50, 0.00215),
        ),
        (
            "gpt-5",
            {"input": 0, "input_flex": 400, "input_flex_cache_read": 600, "output": 0, "output_flex": 50},
            (1000, 600, 50, 0.0005375),
        ),
        (
            SONNET,
            {"input": 10, "input_cache_creation_1h": 100_000, "output": 20},
            (100_010, None, 20, 0.60033),
        ),
        (
            SONNET,
            {"input": 10, "input_ephemeral_1h_input_tokens": 100_000, "output": 20},
            (100_010, None, 20, 0.60033),
        ),
        (SONNET, CACHING | {"output_tokens": 60}, (100_100, 50_000, 60, 0.2037)),
    ],
)
def test_langfuses_usage_is_read_whole_or_not_at_all(workspace, model, usage, expected):
    stated = {"type": "generation", "model.name": model, "usage_details": json.dumps(usage)}
    attributes = {f"langfuse.observation.{name}": value for name, value in stated.items()}
    # The prices of tiers start on a date.
    times = dict.fromkeys(("startTimeUnixNano", "endTimeUnixNano"), 1_795_000_000 * 10**9)
    run = receive(workspace, otlp_span(1, attributes, **times))
    assert (run.tokens_in, run.tokens_cached, run.tokens_out, run.cost) == pytest.approx(expected)


def test_a_conversation_that_ends_without_text_has_no_answer(workspace):
    final = json.dumps({"messages": [{"role": "assistant", "content": ""}]})
    receive(workspace, otlp_span(1, {"openinference.span.kind": "AGENT", "output.value": final}))
    assert tree(workspace)[0].output.preview == ""
