"""Agents on the real client libraries, and on LangGraph."""

import os
import textwrap

import pytest

from backtrail.errors import BacktrailError
from tests.conftest import ROOT
from tests.model_server import ModelServer, Say
from tests.replay.conftest import differences

ASKING = Say("Let me look.", [("order_status", {"order": "ZAM-1"})])


def test_every_way_of_asking_is_answered_from_the_vault(agent, model_server, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    model_server.script = [Say("slow down", status=400), ASKING]
    agent.write(f"""
        import openai, types
        from tests.integrations.ways import WAYS, clients
        server = types.SimpleNamespace(url="{model_server.url}", origin="{model_server.origin}")

        @backtrail.run
        def main():
            try:
                WAYS["chat"](clients(server, backtrail.wrap))
            except openai.BadRequestError as error:
                results = [error.status_code, str(error)]
            for ask in WAYS.values():
                reply = ask(clients(server, backtrail.wrap))
                # A stream is cut into other pieces, so only what a helper adds up can be the same.
                is_stream = type(reply) is list
                results.append("ZAM-1" in repr(reply) if is_stream else reply.to_dict(exclude_none=True))
            return results
    """).main()
    model_server.requests.clear()
    found = agent.replay()
    assert (found.result, differences(found), found.refusals, model_server.requests) == ("same", [], [], [])


def test_a_stream_that_broke_off_breaks_again(agent, model_server, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    model_server.script = [Say("Your order was shipped on Monday.", events=5)]
    agent.write(f"""
        import types
        from tests.integrations.ways import WAYS, clients
        server = types.SimpleNamespace(url="{model_server.url}", origin="{model_server.origin}")

        def failure_of(way):
            try:
                WAYS[way](clients(server, backtrail.wrap))
            except Exception as error:
                return repr(error)
            raise AssertionError(way)

        @backtrail.run
        def main():
            ways = ("chat stream", "responses stream", "async messages helper", "async responses helper")
            return list(map(failure_of, ways))
    """).main()
    found = agent.replay()
    assert (found.result, differences(found)) == ("same", [])


@pytest.mark.parametrize(
    "error", [{"error": {"message": "Overloaded"}}, {"type": "error", "message": "Overloaded"}]
)
def test_the_text_before_an_error_event_comes_again(agent, model_server, error):
    model_server.script = [Say("Your order was shipped on Monday.", events=5, error=error)]
    agent.write(f"""
        import openai

        def read(stream, text_of):
            said = ""
            try:
                for event in stream:
                    said += text_of(event) or ""
            except openai.APIError as error:
                said += error.message
            assert said.startswith("Your")
            return said

        @backtrail.run
        def main():
            client = backtrail.wrap(openai.OpenAI(base_url="{model_server.url}", api_key="none"))
            chat = client.chat.completions.create(model="m", messages=[], stream=True)
            said = read(chat, lambda chunk: chunk.choices and chunk.choices[0].delta.content)
            response = client.responses.create(model="m", input="Where?", stream=True)
            return said, read(response, lambda event: getattr(event, "delta", getattr(event, "message", "")))
    """).main()
    found = agent.replay()
    assert (found.result, differences(found)) == ("same", [])


def test_async_streams_go_live_to_another_model(agent, model_server, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    agent.write(f"""
        import types
        from tests.integrations.ways import WAYS, clients
        server = types.SimpleNamespace(url="{model_server.url}", origin="{model_server.origin}")

        @backtrail.run
        def main():
            for way in ("async messages helper", "async responses helper"):
                WAYS[way](clients(server, backtrail.wrap))
    """).main()
    with ModelServer("Hello.", "Goodbye.") as other:
        found = agent.replay(model="large", base_url=other.url.replace("127.0.0.1", "localhost"))
    assert (differences(found), found.refusals) == (['turn 2: answers "Goodbye." (was "Hello.")'], [])
    assert [request["model"] for request in other.requests] == ["large", "large"]


GRAPH = """
    import openai
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    @tool
    @backtrail.tool(effect="write")
    def order_status(order: str) -> dict:
        "Tells where an order is."
        with open("effects", "a") as file:
            file.write("ran ")
        return {"status": "shipped"}

    model = ChatOpenAI(model="small", base_url="URL", api_key="test")
    backtrail.wrap(model.root_client)
    graph = StateGraph(MessagesState)
    model = model.bind_tools([order_status])
    graph.add_node("model", lambda state: {"messages": model.invoke(state["messages"])})
    graph.add_node("tools", ToolNode([order_status]))
    graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")

    @backtrail.run("support")
    def main(question: str) -> str:
        return graph.compile().invoke({"messages": [("user", question)]})["messages"][-1].content
"""


def test_a_langgraph_agent_with_decorated_tools(agent, model_server, tmp_path):
    model_server.script = [ASKING, "It has shipped."]
    agent.write(GRAPH.replace("URL", model_server.url)).main("Where is ZAM-1?")
    assert agent.replay().result == "same"

    with ModelServer(Say("Looking.", ASKING.calls), "It is lost.") as other:
        found = agent.replay(model="large", base_url=other.url)
    assert [step.result for step in found.steps] == ["same", "different", "different"]
    assert found.causes == ["model"]
    assert [request["model"] for request in other.requests] == ["large", "large"]
    assert other.requests[1]["messages"][-1]["content"] == '{"status": "shipped"}'
    assert (len(model_server.requests), (tmp_path / "effects").read_text()) == (2, "ran ")


def test_calls_that_an_instrumentation_also_sees_are_replayed_once(agent, model_server, script):
    model_server.script = [ASKING, "It has shipped."]
    instrumented = """
    from openinference.instrumentation.langchain import LangChainInstrumentor
    LangChainInstrumentor().instrument(tracer_provider=backtrail.instrument())
    """
    source = textwrap.dedent(GRAPH.replace("URL", model_server.url) + instrumented)
    agent.file.write_text("import backtrail" + source)
    script("import agent; agent.main('Where is ZAM-1?')")
    assert [(step.name, step.result) for step in agent.replay().steps] == [("model", "same")] * 2


def test_a_tool_that_was_not_decorated_makes_replay_refuse_the_code(agent, model_server):
    model_server.script = [ASKING, "It has shipped."]
    source = GRAPH.replace("URL", model_server.url).replace('@backtrail.tool(effect="write")', "")
    agent.write(source).main("Where is ZAM-1?")
    with pytest.raises(BacktrailError, match=r"order_status\(order=ZAM-1\).*@backtrail.tool.*--no-code"):
        agent.replay()
