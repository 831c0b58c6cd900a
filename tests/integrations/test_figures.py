"""Figures of live runs, through decorators, wrapped clients and frameworks' own instrumentation."""

import openai
import pytest
from mcp.types import CallToolResult, TextContent

import backtrail
from backtrail.api.runs import runs, show
from backtrail.render.conversation import last_said
from tests.model_server import ModelServer, Say

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_function_that_returns_the_response_needs_no_call_to_usage(recorded, stream):
    with ModelServer(Say("Hi there.", tokens_in=1000, tokens_out=500, finish="length")) as server:
        create = openai.OpenAI(base_url=server.url, api_key="test").chat.completions.create

        @backtrail.model
        def whole(messages):
            return create(model="gpt-4o", messages=messages)

        @backtrail.model
        def streamed(messages):
            yield from create(
                model="gpt-4o", messages=messages, stream=True, stream_options={"include_usage": True}
            )

        with pytest.raises(backtrail.Braked), backtrail.run("chat", limits=backtrail.Limits(cost=0.007)):
            for _ in range(2):
                list(streamed(HELLO)) if stream else whole(HELLO)
    shown = recorded()
    [turn] = [span for span in shown.spans if span.kind == "model"]
    assert (shown.run.cost, turn.output.preview, turn.finish_reason) == (0.0075, "Hi there.", "length")


def test_a_tier_without_a_price_counts_towards_a_limit_at_the_standard_price(recorded):
    with ModelServer(Say("Hi.", tokens_in=1000, tokens_out=500)) as server:
        client = backtrail.wrap(openai.OpenAI(base_url=server.url, api_key="test"))
        with pytest.raises(backtrail.Braked), backtrail.run("chat", limits=backtrail.Limits(cost=0.01)):
            for _ in range(5):
                client.chat.completions.create(model="gpt-4o", messages=HELLO, service_tier="scale")
    run = recorded().run
    assert (run.turns, run.cost) == (2, None)


def test_a_reply_cut_by_length_is_shown_counted_and_suspected(recorded, cli):
    with ModelServer(Say("The total is", finish="length")) as server:
        client = backtrail.wrap(openai.OpenAI(base_url=server.url, api_key="test"))
        client.chat.completions.create(model="gpt-4o", messages=HELLO)
    assert [suspect.rule for suspect in recorded().suspects] == ["cut_off"]
    assert "CUT OFF by length" in cli("show", "last").stdout
    assert "reply cut off by length" in cli("signals").stdout


@pytest.mark.parametrize("failed", [False, True])
def test_an_mcp_result_that_is_flagged_is_no_success(recorded, cli, failed):
    result = CallToolResult(content=[TextContent(type="text", text="[1, 2, 3]")], isError=failed)
    assert backtrail.tool(lambda order: result, name="refund", effect="write")("A-1") is result
    shown = recorded()
    [call] = [span for span in shown.spans if span.kind == "tool"]
    outcome = "rejected" if failed else "ok"
    assert (call.status, call.output.items, shown.run.writes) == (outcome, 3, int(not failed))
    assert [entry["outcome"] for entry in cli("audit", "list", "--json")] == [outcome]


def test_langgraph_through_its_instrumentation(script, workspace):
    source = """
        import sys, backtrail
        from langchain_core.caches import InMemoryCache
        from langchain_core.messages import AIMessage
        from langchain_core.tools import tool
        from langchain_openai import ChatOpenAI
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode
        from langgraph.types import Command, interrupt
        from openinference.instrumentation.langchain import LangChainInstrumentor

        LangChainInstrumentor().instrument(tracer_provider=backtrail.instrument())
        model = ChatOpenAI(model="gpt-4o", base_url=sys.argv[1], api_key="test", cache=InMemoryCache())
        for _ in range(2):
            model.invoke("Hello", {"metadata": {"user_id": "u-17"}})

        model = ChatOpenAI(model="gpt-4o", base_url=sys.argv[1], api_key="test", stream_usage=False)
        backtrail.wrap(model.root_client)
        with backtrail.run("streamed"):
            list(model.stream("Hello"))

        @tool
        @backtrail.tool(effect="write")
        def refund(order: str) -> str:
            "Refund an order."
            return "done" if interrupt("approve?") else "declined"

        graph = StateGraph(MessagesState).add_node("tools", ToolNode([refund])).add_edge(START, "tools")
        app = graph.compile(checkpointer=InMemorySaver())
        asking = AIMessage("", tool_calls=[{"id": "t", "name": "refund", "args": {"order": "A-1"}}])
        for given in ({"messages": [asking]}, Command(resume=True)):
            with backtrail.run("refunds"):
                app.invoke(given, {"configurable": {"thread_id": "1"}})
    """
    with ModelServer(Say("Hi.", tokens_in=1000, tokens_out=500), Say("Hi.", tokens_in=None)) as server:
        script(source, server.url)
    miss, hit, streamed, paused, approved = (run.summary for run in reversed(runs(workspace)))
    assert (miss.cost, hit.cost, miss.user is not None) == (0.0075, 0, True)
    assert (streamed.turns, streamed.tokens_in) == (1, None)
    assert [(run.tool_errors, run.writes) for run in (paused, approved)] == [(0, 0), (0, 1)]


def test_a_chat_model_called_outside_a_run_counts_once(script, workspace):
    source = """
        import asyncio, sys, backtrail
        from langchain_openai import ChatOpenAI
        from openinference.instrumentation.langchain import LangChainInstrumentor

        LangChainInstrumentor().instrument(tracer_provider=backtrail.instrument())
        model = ChatOpenAI(model="gpt-4o", base_url=sys.argv[1], api_key="test", stream_usage=True)

        async def main():
            await asyncio.gather(model.ainvoke("a"), model.ainvoke("b"))
            [chunk async for chunk in model.astream("c")]

        asyncio.run(main())
        model.batch(["d", "e"])
        list(model.stream("f"))
        model.invoke("g")
        model.root_client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "h"}])
    """
    with ModelServer(Say("Hi.", tokens_in=1000, tokens_out=500)) as server:
        script(source, server.url)
    assert [(run.summary.turns, run.summary.cost) for run in runs(workspace)] == [(1, 0.0075)] * 8


@pytest.mark.parametrize("api", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_a_streamed_agents_sdk_run_with_a_handoff(script, workspace, api):
    source = """
        import asyncio, sys, agents, backtrail, openai
        from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

        OpenAIAgentsInstrumentor().instrument(tracer_provider=backtrail.instrument())
        client = openai.AsyncOpenAI(base_url=sys.argv[1], api_key="test")
        model = getattr(agents, sys.argv[2])("gpt-4o", client)

        @agents.function_tool
        def balance(account: str) -> str:
            return "The balance is 1250.40"

        billing = agents.Agent(name="Billing", model=model, tools=[balance])
        triage = agents.Agent(name="triage", model=model, handoffs=[billing])

        async def main():
            async for _ in agents.Runner.run_streamed(triage, "What is on account A-1?").stream_events():
                pass

        asyncio.run(main())
    """
    turns = (
        Say(calls=[("transfer_to_billing", {})]),
        Say(calls=[("balance", {"account": "A-1"})]),
        "It is 1250.40.",
    )
    with ModelServer(*turns) as server:
        script(source, server.url, api)
    shown = show(workspace, "last")
    assert (shown.run.turns, shown.run.tool_calls, shown.suspects) == (3, 2, [])
    assert last_said(shown.spans).text == "It is 1250.40."


def test_a_write_that_the_provider_ran_is_counted_masked_and_audited(recorded, cli, stored_bytes, tmp_path):
    (tmp_path / "backtrail.toml").write_text('[tools]\nsend_mail = "irreversible"')
    call = {"type": "mcp_call", "id": "m", "name": "send_mail", "arguments": '{"to": "anna@example.com"}'}
    backtrail.model(lambda messages: {"object": "response", "output": [call | {"output": "sent"}]})(HELLO)
    assert (recorded().run.tool_calls, recorded().run.irreversible) == (1, 1)
    [entry] = cli("audit", "list", "--json")
    assert (entry["tool"], entry["outcome"], entry["output"]) == ("send_mail", "ok", "sent")
    assert b"anna@example.com" not in stored_bytes()
