"""The `conversation` command."""

from typing import TYPE_CHECKING

import typer

from backtrail.cli.output import Json, RunName, print_json, say
from backtrail.workspace import Workspace

if TYPE_CHECKING:
    from backtrail.render.conversation import ConversationLine
    from backtrail.trace.records import Feedback, Summary

app = typer.Typer()
_STYLES = {"user": "bold green", "agent": "bold blue", "tool": "cyan"}
_INDENT = 7


@app.command()
def conversation(run: RunName, as_json: Json = False) -> None:
    """Show what was said in a run's whole session, with the tool calls in between."""
    from backtrail.api import conversations

    with Workspace() as workspace:
        if as_json:
            print_json(conversations.conversation(workspace, run))
            return
        session = conversations.session(workspace, run)
    for each in session:
        _say_heading(each.run)
        for line in each.lines:
            _say_line(line)
        if each.gone:
            say((each.gone, "dim"))
        for report in each.feedback:
            _say_report(report)
    if any(line.cut for each in session for line in each.lines):
        say(("\n`backtrail reveal RUN SPAN` shows the whole of what is cut.", "dim"), lines=True)


def _say_heading(run: "Summary") -> None:
    from backtrail.cli.tree import stop_part
    from backtrail.render.outline import run_facts

    say(("── ", "dim"), (run.name, "bold"), "  ", stop_part(run), ("  " + "  ".join(run_facts(run)), "dim"))


def _say_line(line: "ConversationLine") -> None:
    from backtrail.llm.messages import as_text

    text = line.text
    if line.tool:
        text = f"{line.tool} {'' if line.arguments is None else as_text(line.arguments)}" + (
            text and f"\n→ {text}"
        )
    mark = f"  [cut: span {line.span[:8]}]" if line.cut else ""
    indented = text.replace("\n", "\n" + " " * _INDENT)
    say((line.role.ljust(_INDENT), _STYLES[line.role]), indented, (mark, "yellow"), lines=True)


def _say_report(report: "Feedback") -> None:
    from backtrail.render.problems import report_text

    say((report_text(report), "italic"))
