"""The `feedback` commands, which take reports of wrong answers and triage them."""

from typing import TYPE_CHECKING, Annotated

import typer

from backtrail.cli.output import Json, Limit, RunName, print_json, say
from backtrail.errors import BacktrailError
from backtrail.workspace import Workspace

if TYPE_CHECKING:
    from backtrail.trace.records import Feedback

app = typer.Typer()
feedback_app = typer.Typer(
    help="Report wrong answers, list the reports and triage them.", no_args_is_help=True
)
app.add_typer(feedback_app, name="feedback")


@feedback_app.command("add")
def add(
    run: RunName,
    wrong: Annotated[bool, typer.Option("--wrong", help="The answer was wrong.")] = False,
    right: Annotated[bool, typer.Option("--right", help="The answer was right.")] = False,
    comment: Annotated[str | None, typer.Option(help="What was wrong. It is masked like all else.")] = None,
    json: Json = False,
) -> None:
    """Report a run. A wrong one counts as failed, and keeps its detail until it is triaged."""
    from backtrail.api.feedback import add_feedback

    if wrong == right:
        raise BacktrailError("Give either --wrong or --right.")
    with Workspace() as workspace:
        report = add_feedback(workspace, run, "wrong" if wrong else "right", comment)
    if json:
        print_json(report)
    elif report.name is None:
        say("No run has this id yet. The report waits for it.")
    elif wrong:
        say(f"Reported as wrong. `backtrail feedback open {report.run[:12]}` proposes a cause.")
    else:
        say("Reported as right.")


@feedback_app.command("list")
def list_reports(
    only_open: Annotated[bool, typer.Option("--open", help="Only those that wait for triage.")] = False,
    limit: Limit = 50,
    json: Json = False,
) -> None:
    """List reports: the open ones, oldest first, and then the rest, newest first."""
    from backtrail.api.inbox import inbox
    from backtrail.render.formatting import counted, seconds

    with Workspace() as workspace:
        found = inbox(workspace, limit)
    reports = (found.open if only_open else found.open + found.closed)[: limit or None]
    if json:
        print_json(reports)
        return
    for report in reports:
        _print(report, report.name or f"{report.run} (not stored yet)")
    took = found.median_seconds_to_cause
    pace = "" if took is None else f" Median time from opening one to naming its cause: {seconds(took)}."
    say((f"{counted(found.open_count, 'report')} to triage, {found.closed_count:,} closed.{pace}", "dim"))


@feedback_app.command("open")
def open_run(run: RunName, json: Json = False) -> None:
    """Show a run's reports and the proposed cause. The time to triage counts from here."""
    from backtrail.api.explanations import explanation
    from backtrail.api.feedback import is_open, open_reports
    from backtrail.api.runs import show

    with Workspace() as workspace:
        view = show(workspace, run)
        reports = open_reports(workspace, view.run.id)
        explained = explanation(workspace, view.run.id)
    judged = explained.suspects if explained else []
    proposal = judged[0] if judged else next((each for each in view.suspects[:1] if each.cause), None)
    if json:
        print_json({"reports": reports, "proposal": proposal})
        return
    for report in reports:
        _print(report, view.run.name)
    if not reports:
        say(f"Nobody has reported {view.run.name}.")
    elif not any(map(is_open, reports)):
        say("None of them waits for triage.")
    elif proposal and proposal.cause:
        own = (span.name for span in view.spans if (span.run, span.id) == (proposal.run, proposal.span))
        where = next(own, "another run of its session")
        say("Proposed cause: ", (proposal.cause, "bold"), f", at {where}: {proposal.reason}")
        say(f"To accept it: backtrail feedback triage {view.run.id[:12]} --action ACTION")
    else:
        say(view.gone or f"No evidence, so no cause is proposed. See `backtrail show {view.run.id[:12]}`.")


@feedback_app.command("triage")
def triage_run(
    run: RunName,
    cause: Annotated[
        str | None,
        typer.Option(help="tool_argument, missing_data, model, user_expectation or your own."),
    ] = None,
    action: Annotated[str | None, typer.Option(help="tool_fix, prompt, eval_case or none.")] = None,
    span: Annotated[
        str | None,
        typer.Option(help="The span at fault, by id or name."),
    ] = None,
    json: Json = False,
) -> None:
    """Name the cause of a run's open reports, and what is to be done.

    What you leave out stays as it was triaged before, or else is what the suspects propose.
    """
    from backtrail.api.triage import triage

    with Workspace() as workspace:
        reports = triage(workspace, run, cause, action, span)
    if json:
        print_json(reports)
        return
    for report in reports:
        _print(report, report.run[:12])


def _print(report: "Feedback", run: str) -> None:
    if report.cause:
        by = f", by {report.triaged_by}" if report.triaged_by else ""
        state = (
            f"{report.cause}{f' at {report.span}' if report.span else ''}, action {report.action}{by}",
            "cyan",
        )
    else:
        state = ("wrong, open", "bold red") if report.verdict == "wrong" else ("right", "green")
    say((f"{report.at:%Y-%m-%d %H:%M}  ", "dim"), (run, "bold"), "  ", state)
    if report.comment:
        say(f"    {report.comment}")
