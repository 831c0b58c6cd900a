"""Models that call neither the openai nor the anthropic package, as Gemini's and Bedrock's do not."""

from pathlib import Path

import pytest

LANGCHAIN = """
    from langchain.agents import create_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, AIMessageChunk
    from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

    def reply(messages):
        call = {"name": "refund", "args": {"order": 7}, "id": "call_1"}
        usage = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}
        text = ask(messages[-1].type == "tool")
        return {"content": text, "tool_calls": [] if text else [call], "usage_metadata": usage}

    class Other(BaseChatModel):
        _llm_type = "other"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, stop=None, run_manager=None):
            return ChatResult(generations=[ChatGeneration(message=AIMessage(**reply(messages)))])

        def _stream(self, messages, stop=None, run_manager=None):
            yield ChatGenerationChunk(message=AIMessageChunk(""))
            yield ChatGenerationChunk(message=AIMessageChunk(**reply(messages)))

    graph = create_agent(Other(), [refund])

    async def answer(text, streamed):
        given = {"messages": [("user", text)]}
        if streamed:
            chunks = [chunk async for chunk, _ in graph.astream(given, stream_mode="messages")]
            return "".join(chunk.text for chunk in chunks if chunk.type != "tool")
        return await graph.ainvoke(given)
"""
PYDANTIC_AI = """
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    def reply(messages, info):
        text = ask(len(messages) > 1)
        return ModelResponse([TextPart(text) if text else ToolCallPart("refund", {"order": 7})])

    async def stream(messages, info):
        yield ask(len(messages) > 1) or {0: DeltaToolCall("refund", '{"order": 7}')}

    shop = Agent(FunctionModel(reply, stream_function=stream), instructions="Help.", tools=[refund])

    async def answer(text, streamed):
        if streamed:
            async with shop.run_stream(text) as result:
                return await result.get_output()
        return await shop.run(text)
"""
SHARED = '''
    import backtrail
    backtrail.instrument()

    def ask(has_reply):
        with open("asked.txt", "a") as file:  # a replay's sandbox would refuse this
            file.write("x")
        return "It is refunded." if has_reply else ""

    def refund(order: int) -> str:
        """Refund an order."""
        return "Done."

    @backtrail.run
    async def agent(text, streamed):
        return await answer(text, streamed)

    async def main():
        for streamed in (False, True):
            await agent("Refund order 7.", streamed)
'''


@pytest.mark.parametrize("framework", [LANGCHAIN, PYDANTIC_AI], ids=["langchain", "pydantic_ai"])
def test_their_turns_are_recorded_and_replayed(project, framework):
    project.write(SHARED + framework, refund="write")
    project.python("-c", "import app, asyncio; asyncio.run(app.main())")

    recorded = project.runs()
    for run in recorded:
        assert (run.turns, run.tool_calls, project.answer(run)) == (2, 1, "It is refunded.")
        assert run.tokens_in > 0
        asking, answering = project.spans(run, "model")
        assert ([call.name for call in asking.asks], answering.output.preview) == (
            ["refund"],
            "It is refunded.",
        )
    project.assert_cases_pass(recorded)
    assert Path("asked.txt").read_text() == "xxxx"
