"""The same support agent on three frameworks, run three times: `python support_agent.py FRAMEWORK URL`."""

import os
import sys
from contextlib import suppress

import backtrail

framework, url = sys.argv[1:]
os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY="test", LANGSMITH_TRACING="false")
QUESTION = "I am jan.kowalski@example.com. Where is my order?"
MOST_TURNS = 4


def order_status(order: int) -> dict:
    """Looks an order up."""
    return {"order": order, "status": "sent"}


def send_mail(address: str, body: str) -> str:
    """Sends a mail."""
    return "queued"


tools = [order_status, backtrail.tool(send_mail, effect="irreversible")]


def pydantic_ai():
    from pydantic_ai import Agent, UsageLimits

    backtrail.instrument()
    Agent.instrument_all()
    agent = Agent("openai-chat:gpt-4o-mini", name="support", tools=tools)
    return lambda: agent.run_sync(QUESTION, usage_limits=UsageLimits(request_limit=MOST_TURNS))


def openai_agents():
    from agents import Agent, Runner, function_tool
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    OpenAIAgentsInstrumentor().instrument(tracer_provider=backtrail.instrument())
    agent = Agent("support", model="gpt-4o-mini", tools=[function_tool(tool) for tool in tools])
    return lambda: Runner.run_sync(agent, QUESTION, max_turns=MOST_TURNS)


def langgraph():
    from langchain_openai import ChatOpenAI
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition
    from openinference.instrumentation.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument(tracer_provider=backtrail.instrument())
    model = ChatOpenAI(model="gpt-4o-mini").bind_tools(tools)
    graph = StateGraph(MessagesState)
    graph.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools))
    graph.set_entry_point("agent").add_conditional_edges("agent", tools_condition).add_edge("tools", "agent")
    agent = graph.compile(name="support")
    return lambda: agent.invoke({"messages": [("user", QUESTION)]}, {"recursion_limit": 2 * MOST_TURNS})


answer = globals()[framework]()
answer()
with backtrail.run("outer", user="jan"):
    answer()
with suppress(Exception):
    answer()  # the model never stops asking
