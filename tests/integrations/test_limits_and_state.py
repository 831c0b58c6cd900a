"""Limits, sub-agents and other ways to keep a conversation, on Pydantic AI and the OpenAI Agents SDK."""

from pathlib import Path

import pytest

from tests.disk import readable_bytes
from tests.model_server import Say

REFUND = Say(calls=[("refund", {"order": 7})])


def test_pydantic_ai_with_a_guard_a_history_argument_and_structured_output(project):
    project.write(
        """
        from contextlib import suppress
        import backtrail
        from pydantic import BaseModel
        from pydantic_ai import Agent, ModelMessage, RunContext

        backtrail.instrument()

        class Answer(BaseModel):
            text: str

        guard = Agent("openai-chat:gpt-4o-mini")
        shop = Agent("openai-responses:gpt-4o-mini", output_type=Answer, deps_type=str)

        @shop.tool
        async def refund(context: RunContext[str], order: int) -> str:
            with open("refunds.txt", "a") as file:
                print(order, file=file)
            return "Done."

        @backtrail.run(limits=backtrail.Limits(turns=3))
        async def agent(text: str, history: list[ModelMessage]):
            await guard.run(text)
            result = await shop.run(text, message_history=history, deps="eu", conversation_id="c1")
            return result.output, result.all_messages()

        async def main():
            history = []
            for text in ("Hello.", "Thanks.", "Refund order 7."):
                with suppress(backtrail.Braked):
                    _, history = await agent(text, history)
        """,
        refund="irreversible",
    )
    answer = ["Safe.", Say(calls=[("final_result", {"text": "Hello!"})])]
    project.model.script = [*answer, *answer, "Safe.", REFUND]
    project.python("-c", "import app, asyncio; asyncio.run(app.main())")

    first, second, braked = project.runs()
    assert (braked.stop, braked.turns, braked.irreversible, braked.session) == ("turns", 3, 2, "c1")
    project.assert_replays(braked)
    project.assert_cases_pass([first, second])
    project.model.script = ["Safe.", REFUND]
    assert project.replay(second, model="gpt-4o").result == "diverged"
    assert Path("refunds.txt").read_text() == "7\n7\n"


@pytest.mark.parametrize("no_history", ["[]", "None"])
def test_a_helper_of_pydantic_ai_does_not_keep_its_conversation_from_being_masked(project, no_history):
    project.write(
        f"""
        import backtrail
        from pydantic_ai import Agent

        backtrail.instrument()
        titles, shop = Agent("openai-chat:gpt-4o-mini"), Agent("openai-chat:gpt-4o-mini")

        @shop.tool_plain
        def sign_in(password: str) -> str:
            return "Done."

        @backtrail.run
        def agent(text, history):
            result = shop.run_sync(text, message_history=history)
            titles.run_sync("Write a title.")
            return result

        def main():
            agent("Go on.", agent("I use tulipgarden", {no_history}).all_messages())
        """
    )
    project.model.script = ["Hi.", "A", Say(calls=[("sign_in", {"password": "tulipgarden"})]), "Done.", "B"]
    project.python("-c", "import app; app.main()")

    first, second = project.runs()
    assert "I use <secret:" in first.question
    assert first.session == second.session or no_history == "None"


def test_openai_agents_with_a_session_and_tools_of_its_own_and_a_sub_agent(project):
    project.write(
        """
        import json
        from contextlib import suppress
        from pathlib import Path
        import backtrail
        from agents import Agent, FunctionTool, Runner

        class FileSession:
            session_id, session_settings, file = "anna", None, Path("session.json")

            async def get_items(self, limit=None):
                return json.loads(self.file.read_text()) if self.file.exists() else []

            async def add_items(self, items):
                self.file.write_text(json.dumps(await self.get_items() + items))

        async def refund(context, arguments):
            with open("refunds.txt", "a") as file:
                print(arguments, file=file)
            return "Done."

        schema = {"type": "object", "properties": {"order": {"type": "integer"}}}
        expert = Agent("Expert", model="gpt-4o-mini").as_tool("ask_expert", "Ask the expert.")
        tools = [FunctionTool("refund", "Refund.", schema, refund), expert]
        shop = Agent("Shop", model="gpt-4o-mini", tools=tools)
        backtrail.instrument()

        @backtrail.run(limits=backtrail.Limits(repeats=1))
        def agent(*texts):
            return [Runner.run_sync(shop, text, session=FileSession()) for text in texts]

        def main():
            agent("Hello.")
            agent("Ask the expert.", "Thanks.")
            with suppress(Exception):
                agent("Refund order 7.")
        """,
        refund="irreversible",
    )
    ask = Say(calls=[("ask_expert", {"input": "Well?"})])
    project.model.script = ["Hello!", ask, "Yes.", "The expert agrees.", "Welcome.", REFUND]
    project.python("-c", "import app; app.main()")

    first, second, braked = project.runs()
    assert (second.turns, project.calls(second)) == (4, [("ask_expert", "ok")])
    assert (braked.stop, project.audit()) == ("loop", [("refund", "ok")])
    project.assert_replays(braked)
    project.assert_cases_pass([first, second])
    assert len(Path("refunds.txt").read_text().splitlines()) == 1


def test_the_state_of_a_long_conversation_grows_with_its_new_text(project, workspace):
    project.write(
        """
        import os
        import backtrail
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.graph import MessagesState, StateGraph

        backtrail.instrument()
        builder = StateGraph(MessagesState).set_entry_point("reply")
        builder.add_node("reply", lambda state: {"messages": [("ai", str(list(os.urandom(1000))))]})
        graph = builder.compile(checkpointer=InMemorySaver())

        @backtrail.run
        def agent(text):
            graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": "t"}})
        """
    )
    project.python("-c", "import app; [app.agent('More.') for _ in range(30)]")
    sizes = [
        sum(len(entry.blob) for entry in workspace.store.sealed(run.id) if entry.run == run.id)
        for run in project.runs()
    ]
    assert sizes[-1] < 2 * sizes[3]


RENAMED = {
    "langgraph": """
        from langchain.agents import create_agent
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langchain_core.tools import tool
        from langgraph.checkpoint.memory import InMemorySaver

        pausing = [HumanInTheLoopMiddleware({"file_note": True})]
        tools = [tool("file_note")(note)]
        graph = create_agent("openai:gpt-4o-mini", tools, middleware=pausing, checkpointer=InMemorySaver())
        ask = lambda: graph.invoke({"messages": [("user", "Go.")]}, {"configurable": {"thread_id": "t"}})
        """,
    "openai agents": """
        from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
        from openai import AsyncOpenAI

        tools = [function_tool(note, name_override="file_note", needs_approval=True)]
        clerk = Agent("clerk", tools=tools, model=OpenAIChatCompletionsModel("gpt-4o-mini", AsyncOpenAI()))
        ask = lambda: Runner.run_sync(clerk, "Go.")
        """,
    "pydantic ai": """
        from pydantic_ai import Agent, DeferredToolRequests, FunctionToolset

        tools = FunctionToolset([note]).prefixed("file").approval_required()
        clerk = Agent("openai-chat:gpt-4o-mini", toolsets=[tools], output_type=[str, DeferredToolRequests])
        ask = lambda: clerk.run_sync("Go.")
        """,
}


@pytest.mark.parametrize("framework", RENAMED)
def test_a_renamed_confidential_tool_keeps_its_arguments_while_it_waits_for_approval(
    project, data_dir, framework
):
    project.write(
        """
        import backtrail

        backtrail.instrument()

        @backtrail.tool(confidential=True)
        def note(text: str) -> str:
            "File a note."
        """
        + RENAMED[framework]
    )
    project.model.script = [Say(calls=[("file_note", {"text": "end the snorvik deal this week"})])]
    project.python("-c", "import app, backtrail; backtrail.run('clerk')(app.ask)()")
    content = readable_bytes(data_dir)
    assert b"<confidential:" in content and b"snorvik" not in content


def test_what_a_confidential_tool_reads_from_a_frameworks_storage_is_not_kept(project, data_dir):
    project.write(
        """
        import backtrail
        from langgraph.store.memory import InMemoryStore

        backtrail.instrument()
        store = InMemoryStore()
        store.put(("notes",), "open", {"text": "wren nests here"})
        store.put(("notes",), "closed", {"text": "snorvik is for sale"})

        @backtrail.tool(confidential=True)
        def check():
            return len(store.get(("notes",), "closed").value)

        @backtrail.run
        def agent():
            store.get(("notes",), "open")
            check()
        """
    )
    project.python("-c", "import app; app.agent()")
    content = readable_bytes(data_dir)
    assert b"wren nests" in content and b"snorvik" not in content
