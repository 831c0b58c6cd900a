"""LangGraph and LangChain programs in the shapes that the example does not have."""

from pathlib import Path

import psycopg

from tests.model_server import Say

REFUND = Say(calls=[("refund", {"order": 7})])
RECORD = ("-c", "import app; app.main()")


def test_clients_made_before_instrument_with_a_pool_a_subgraph_a_store_and_approval(
    project, postgres, monkeypatch
):
    monkeypatch.setenv("DATABASE_URL", postgres)
    project.write(
        """
        import os
        from typing import Annotated, TypedDict
        import backtrail
        from langchain_core.embeddings import DeterministicFakeEmbedding
        from langchain_core.messages import ToolMessage
        from langchain_core.tools import tool
        from langchain_core.vectorstores import InMemoryVectorStore
        from langchain_openai import ChatOpenAI
        from langgraph.channels.delta import DeltaChannel
        from langgraph.checkpoint.postgres import PostgresSaver
        from langgraph.graph import MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, ToolRuntime, tools_condition
        from langgraph.store.postgres import PostgresStore
        from langgraph.types import Command, interrupt
        from psycopg_pool import ConnectionPool

        pool = ConnectionPool(os.environ["DATABASE_URL"], kwargs={"autocommit": True}, open=True)
        pool.wait()
        saver, memory = PostgresSaver(pool), PostgresStore(pool)
        saver.setup()
        memory.setup()
        faq = InMemoryVectorStore(DeterministicFakeEmbedding(size=4))
        faq.add_texts(["We refund.", "We ship."], ids=["refunds", "shipping"])

        class State(MessagesState):
            log: Annotated[list, DeltaChannel(lambda log, writes: log + sum(writes, []))]

        @tool
        def refund(order: int, runtime: ToolRuntime) -> Command:
            "Refund an order."
            with open("refunds.txt", "a") as file:
                print(order, file=file)
            reply = ToolMessage("Refunded.", tool_call_id=runtime.tool_call_id)
            return Command(update={"messages": [reply], "log": ["refund"]})

        model = ChatOpenAI(model="gpt-4o-mini").bind_tools([refund])

        def ask(state: State):
            [found] = faq.as_retriever(search_kwargs={"k": 1}).invoke("refunds")
            [(_, score)] = faq.similarity_search_with_score("shipping", k=1)
            tone = memory.get(("shop",), "tone")
            system = f"{found.page_content} {score:.2f} {tone.value} {state['log']}"
            return {"messages": [model.invoke([("system", system), *state["messages"]])], "log": ["ask"]}

        def approve(state: MessagesState):
            interrupt("Sure?")

        checked = StateGraph(MessagesState).add_node(approve).set_entry_point("approve").compile()
        builder = StateGraph(State).add_node(ask).add_node("check", checked)
        builder.add_node("tools", ToolNode([refund]))
        builder.set_entry_point("ask").add_edge("check", "tools").add_edge("tools", "ask")
        builder.add_conditional_edges("ask", tools_condition, {"tools": "check", "__end__": "__end__"})
        graph = builder.compile(checkpointer=saver)

        backtrail.instrument()

        @backtrail.run
        def agent(text):
            given = Command(resume=True) if text == "yes" else {"messages": [("user", text)]}
            return graph.invoke(given, {"configurable": {"thread_id": 12}})

        def main():
            memory.put(("shop",), "tone", {"tone": "warm"})
            for text in ("Hello.", "Refund order 7.", "yes"):
                agent(text)
            pool.close()
        """,
        refund="irreversible",
    )
    project.model.script = ["Hello!", REFUND, "It is refunded."]
    project.python(*RECORD)

    recorded = first, paused, _ = project.runs()
    assert [(run.stop, run.irreversible) for run in recorded] == [("answered", 0)] * 2 + [("answered", 1)]
    assert project.calls(first) == [("VectorStoreRetriever", "ok"), ("InMemoryVectorStore", "ok")]
    assert project.calls(paused)[-1] == ("refund", "paused")
    assert project.audit() == [("refund", "paused"), ("refund", "ok")]
    assert project.whole(first, project.spans(first, "tool")[0]).output[0]["score"] is not None
    with psycopg.connect(postgres, autocommit=True) as database:
        before = database.execute("SELECT count(*) FROM checkpoints").fetchone()
        project.assert_cases_pass(recorded)
        project.assert_replays(first, live_reads=True)
        assert database.execute("SELECT count(*) FROM checkpoints").fetchone() == before
    assert Path("refunds.txt").read_text() == "7\n"


def test_each_call_counts_once_with_decorators_wrap_and_another_instrumentation(project):
    project.write(
        """
        import backtrail
        from langchain.agents import create_agent
        from langchain_core.tools import tool
        from langchain_openai import ChatOpenAI
        from openinference.instrumentation.langchain import LangChainInstrumentor

        LangChainInstrumentor().instrument(tracer_provider=backtrail.instrument())

        @tool("refund")
        @backtrail.tool(effect="irreversible", mask="note")
        def refund_order(order: int, note: str = "") -> dict:
            "Refund an order."
            return {"refunded": order}

        @backtrail.tool("status", effect="read")
        def read_status(order):
            return "sent"

        @tool
        def status(order: int) -> str:
            "Look up an order."
            return f"It is {read_status(order)}."

        model = ChatOpenAI(model="gpt-4o-mini", stream_usage=True)
        backtrail.wrap(model.root_client)
        graph = create_agent(model, [refund_order, status])

        @backtrail.run
        def agent(text, mode):
            yield from graph.stream({"messages": [("user", text)]}, stream_mode=mode)

        def main():
            for mode in ("messages", "updates"):
                list(agent("Refund order 7.", mode))
        """
    )
    calls = [("status", {"order": 7}), ("refund", {"order": 7, "note": "tell nobody"})]
    project.model.script = [Say(calls=calls), "It is refunded."] * 2
    project.python(*RECORD)

    recorded = project.runs()
    for run in recorded:
        assert (run.turns, run.tokens_in, run.tool_calls, run.irreversible) == (2, 200, 2, 1)
        assert project.answer(run) == "It is refunded."
        assert not any("nobody" in span.input.preview for span in project.spans(run, "tool"))
    assert project.audit() == [("refund_order", "ok")] * 2
    project.assert_replays(recorded[0])
    project.assert_cases_pass(recorded)


def test_limits_the_recursion_limit_and_the_cache(project):
    project.write(
        """
        import backtrail
        backtrail.instrument()

        from contextlib import suppress
        from langchain.agents import create_agent
        from langchain_core.caches import InMemoryCache
        from langchain_core.tools import tool
        from langchain_openai import ChatOpenAI

        @tool
        def refund(order: int) -> str:
            "Refund an order."
            return "Try again."

        model = ChatOpenAI(model="gpt-4o-mini", cache=InMemoryCache())
        graph = create_agent(model, [refund])

        @backtrail.run(limits=backtrail.Limits(repeats=2))
        def agent(text, steps):
            return graph.invoke({"messages": [("user", text)]}, {"recursion_limit": steps})

        def main():
            for text, steps in [("Hello.", 9), ("Hello.", 9), ("Refund.", 3), ("Refund it.", 9)]:
                with suppress(Exception):
                    agent(text, steps)
        """,
        refund="write",
    )
    project.model.script = ["Hello!", REFUND]
    project.python(*RECORD)

    asked, cached, looped, braked = project.runs()
    assert asked.cost > 0
    assert (cached.turns, cached.cost, cached.tokens_in, project.answer(cached)) == (1, 0, 0, "Hello!")
    assert [(run.stop, run.writes) for run in (looped, braked)] == [("turns", 1), ("loop", 2)]
    project.assert_replays(looped, braked)
    project.assert_cases_pass([asked, cached])
