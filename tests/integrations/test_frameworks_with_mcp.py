"""Each framework with tools from an MCP server, approvals, its own limit and its own instrumentation."""

import os
import sys
from pathlib import Path

import pytest

from tests.conftest import missing
from tests.integrations.conftest import serving
from tests.model_server import Say

ADD = Say(calls=[("add_note", {"title": "milk", "text": "2 l"}), ("add_note", {"title": "a b", "text": ""})])
ERASE = Say(calls=[("erase", {"title": "milk"})])
LIST = Say(calls=[("list_notes", {})])
RECORD = ("-c", "import app, asyncio; asyncio.run(app.main())")


def assert_noted_paused_and_looped(project):
    """Check runs that add a note, wait for approval to erase it, and reach the framework's limit."""
    noted, paused, looped = project.runs()
    assert sorted(project.calls(noted)) == [("add_note", "ok"), ("add_note", "rejected")]
    assert (noted.turns, noted.tokens_in, project.answer(noted)) == (2, 200, "Noted.")
    assert (paused.writes, project.calls(paused)) == (0, [("erase", "paused")])
    assert (looped.stop, looped.turns) == ("turns", 2)
    assert sorted(project.audit()) == [("add_note", "ok"), ("add_note", "rejected"), ("erase", "paused")]
    Path("server.py").unlink()
    project.assert_replays(looped)
    project.assert_cases_pass([noted, paused])


def test_openai_agents_connected_at_start_up_beside_openinference(project, monkeypatch):
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")  # OpenInference takes the place of its exporter
    project.copy_example("mcp_assistant")
    project.write(
        """
        import sys
        from contextlib import asynccontextmanager, suppress
        import backtrail
        from agents import Agent, MaxTurnsExceeded, Runner, function_tool
        from agents.mcp import MCPServerStdio
        from fastapi import FastAPI
        from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

        OpenAIAgentsInstrumentor().instrument(tracer_provider=backtrail.instrument())
        notes = MCPServerStdio({"command": sys.executable, "args": ["server.py"]}, cache_tools_list=True,
                               client_session_timeout_seconds=60)

        @function_tool(needs_approval=True)
        def erase(title: str) -> str:
            raise AssertionError

        @asynccontextmanager
        async def lifespan(app):
            async with notes:
                await notes.list_tools()
                yield

        app = FastAPI(lifespan=lifespan)
        keeper = Agent("Keeper", model="gpt-4o-mini", mcp_servers=[notes], tools=[erase])
        desk = Agent("Desk", model="gpt-4o-mini", handoffs=[keeper])

        @backtrail.run
        async def agent(text):
            return await Runner.run(desk if text == "Pass on." else keeper, text, max_turns=2)

        async def main():
            async with lifespan(app):
                for text in ("Note it.", "Erase it.", "Pass on."):
                    with suppress(MaxTurnsExceeded):
                        await agent(text)
        """,
        erase="irreversible",
    )
    project.model.script = [ADD, "Noted.", ERASE, Say(calls=[("transfer_to_keeper", {})]), LIST]
    project.python(*RECORD)
    assert project.calls(project.runs()[2]) == [("transfer_to_keeper", "ok"), ("list_notes", "ok")]
    assert_noted_paused_and_looped(project)


def test_pydantic_ai_streaming_from_anthropic_beside_its_own_instrumentation(project):
    project.copy_example("mcp_assistant")
    project.write(
        """
        import sys
        from contextlib import suppress
        import backtrail
        from fastmcp.client.transports import StdioTransport
        from pydantic_ai import Agent, DeferredToolRequests, UsageLimitExceeded, UsageLimits
        from pydantic_ai.mcp import MCPToolset

        backtrail.instrument()
        Agent.instrument_all()
        notes = MCPToolset(StdioTransport(sys.executable, ["server.py"]))
        outputs = [str, DeferredToolRequests]
        keeper = Agent("anthropic:claude-haiku-4-5", toolsets=[notes], output_type=outputs)

        @keeper.tool_plain(requires_approval=True)
        def erase(title: str) -> str:
            raise AssertionError

        @backtrail.run
        async def agent(text):
            async with keeper.run_stream_events(text, usage_limits=UsageLimits(request_limit=2)) as events:
                async for event in events:
                    yield event

        async def main():
            async with keeper:
                for text in ("Note it.", "Erase it.", "List them."):
                    with suppress(UsageLimitExceeded):
                        [event async for event in agent(text)]
        """,
        erase="irreversible",
    )
    project.model.script = [ADD, "Noted.", ERASE, LIST]
    project.python(*RECORD)
    assert_noted_paused_and_looped(project)


@pytest.fixture
def mcp_version_1(monkeypatch):
    packages = Path(sys.prefix, "mcp1")
    if not packages.is_dir():
        missing("version 1 of the mcp package, which `make test` installs")
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    Path("server.py").write_text(
        "from mcp.server.fastmcp import FastMCP\n"
        "server = FastMCP('notes', log_level='ERROR')\n"
        "@server.tool(annotations={'destructiveHint': False})\n"
        "def add_note(title: str, text: str) -> str:\n"
        "    assert title.isalnum(), 'A title is one word.'\n"
        "    return 'Saved.'\n"
        "@server.tool(annotations={'readOnlyHint': True})\n"
        "def erase(title: str) -> str:\n"
        "    return 'Erased.'\n"
        "import sys\n"
        "server.settings.port = int(sys.argv[1]) if sys.argv[1:] else 0\n"
        "server.run('streamable-http' if sys.argv[1:] else 'stdio')\n"
    )


def test_langchain_with_version_1_of_the_mcp_package(project, mcp_version_1):
    project.write(
        """
        import asyncio, os, sys
        from langchain.agents import create_agent
        from langchain_mcp_adapters.client import MultiServerMCPClient
        import backtrail

        backtrail.instrument()
        notes = dict(transport="stdio", command=sys.executable, args=["server.py"], env=dict(os.environ))
        tools = asyncio.run(MultiServerMCPClient({"notes": notes}, tool_name_prefix=True).get_tools())
        graph = create_agent("openai:gpt-4o-mini", tools)

        @backtrail.run
        async def agent(text):
            return await graph.ainvoke({"messages": [("user", text)]})

        async def main():
            await agent("Note it, and erase it.")
        """,
        erase="irreversible",
    )
    calls = [(f"notes_{name}", arguments) for name, arguments in (*ADD.calls, *ERASE.calls)]
    project.model.script = [Say(calls=calls), "Done."]
    project.python(*RECORD)

    [run] = project.runs()
    assert (run.tool_calls, run.rejections, run.writes, run.irreversible) == (3, 1, 2, 1)
    assert sorted(project.audit()) == [
        ("notes_add_note", "ok"),
        ("notes_add_note", "rejected"),
        ("notes_erase", "ok"),
    ]
    Path("server.py").unlink()
    project.assert_replays(run)
    project.assert_cases_pass([run])


def test_a_tool_that_passes_its_call_on_to_a_version_1_server_over_http(project, mcp_version_1, monkeypatch):
    project.write(
        """
        import os
        from langchain_core.tools import tool
        from mcp import ClientSession
        from mcp.client.streamable_http import streamable_http_client
        import backtrail

        backtrail.instrument()

        @backtrail.run
        async def agent():
            async with streamable_http_client(os.environ["NOTES_URL"]) as (read, write, _):
                async with ClientSession(read, write) as session:
                    await session.initialize()

                    @tool
                    async def add_note(title: str) -> str:
                        "Save a note."
                        result = await session.call_tool("add_note", {"title": title, "text": ""})
                        return result.content[0].text

                    replies = [await add_note.ainvoke({"title": title}) for title in ("milk", "a b")]
                    return replies, (await session.call_tool("erase", {"title": "milk"})).isError

        main = agent
        """
    )
    with serving("server.py") as url:
        monkeypatch.setenv("NOTES_URL", f"{url}/mcp")
        project.python(*RECORD)

    [run] = project.runs()
    assert project.calls(run) == [("add_note", "ok"), ("add_note", "rejected"), ("erase", "ok")]
    assert project.audit() == [("add_note", "ok"), ("add_note", "rejected")]
    project.assert_replays(run)
