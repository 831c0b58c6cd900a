"""`bisect` on an example application, which has only `instrument()` and `@backtrail.run`."""

import json
from pathlib import Path

from tests.bisect.conftest import outcomes
from tests.integrations.conftest import project  # noqa: F401
from tests.model_server import Say


def librarian(request):
    system, *_, last = request["messages"]
    if last["role"] == "user":
        return Say(calls=[("count_copies", {"title": "Solaris"})])
    return "Ask at the desk." if "Never count" in json.dumps(system) else f"We have {last['content']}."


def test_a_prompt_that_is_written_in_the_code(project, checkout):  # noqa: F811
    project.copy_example("pydantic_ai_chat")
    project.model.script = [librarian]
    checkout.commit()
    checkout.record("app.py", "Is Solaris in?")
    Path("history.json").unlink()
    checkout.edit("app.py", "reserve books.", "reserve books. Never count them.")
    checkout.edit("app.py", "gpt-4o-mini", "gpt-4.1-mini")
    checkout.commit()
    checkout.record("app.py", "Is Solaris in?")

    found = checkout.bisect("We have 2.")
    assert outcomes(found) == [("code", False), ("prompt", True), ("model", False)]


def test_an_unreported_wrong_run_whose_history_has_other_times_is_not_the_good_run(project, checkout):  # noqa: F811
    checkout.write(
        "chat.py",
        """
        import backtrail
        from pydantic_ai import Agent
        from pydantic_ai.messages import ModelRequest

        backtrail.instrument()
        agent = Agent("openai-chat:gpt-4o-mini", instructions="Never count.")

        @agent.tool_plain
        def count_copies(title: str) -> int:
            return 2

        @backtrail.run
        def chat(question: str, history: list[ModelRequest]) -> str:
            return agent.run_sync(question, message_history=history).output

        if __name__ == "__main__":
            for rule in ("Be kind.", "Never count.", "Never count."):
                with agent.override(instructions=rule):
                    chat("Is Solaris in?", [ModelRequest.user_text_prompt("Hello")])
        """,
    )
    project.model.script = [librarian]
    checkout.commit()
    checkout.record("chat.py")

    assert checkout.bisect("We have 2.", app="chat:chat").cause == "prompt"
