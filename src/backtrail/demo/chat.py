"""Runs the demo's support agent for its chat page."""

import sys
from importlib import import_module

import backtrail
from backtrail.sdk import runtime

EXAMPLES = (
    "Where is my order ZAM-4711?",
    "I am customer KL-0012. What is happening with ZAM-9999?",
    "Please send the invoice for ZAM-2048 to anna@example.com.",
)


def answer(question: str) -> tuple[str, str]:
    """Return the agent's answer, and the link for reporting it."""
    if (project := str(runtime.get().settings.project)) not in sys.path:
        sys.path.insert(0, project)
    agent = import_module("agents.support")
    with agent.support_run() as run:
        run.input = {"question": question}
        run.output = text = agent.support.__wrapped__(question)
        link = backtrail.feedback_url()
    backtrail.flush(5)
    return text, link or ""
