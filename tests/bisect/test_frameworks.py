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
