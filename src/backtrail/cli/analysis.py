"""The `signals` and `compare` commands."""

from typing import Annotated

import typer

from backtrail.cli.output import Agent, Json, RunName, Since, Until, print_json

app = typer.Typer()


@app.command()
def signals(
    agent: Agent = None,
    since: Since = None,
    until: Until = None,
    env: Annotated[str | None, typer.Option(help="Only this environment.")] = None,
    version: Annotated[str | None, typer.Option(help="Only this version of the code.")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Print the findings alone; exit 1 on one, or on a crossed alert.")
    ] = False,
    json: Json = False,
) -> None:
    """Show how the agents are doing: findings first, then steps, stops, cost, rejections and time."""
    from backtrail.api import analysis
    from backtrail.cli import signals_view
    from backtrail.workspace import Workspace

    with Workspace() as workspace:
        found = analysis.signals(workspace, agent=agent, env=env, version=version, since=since, until=until)
    if json:
        print_json(found)
    elif not found.runs and not found.findings:
        signals_view.print_no_runs(filtered=any((agent, since, until, env, version)))
    elif check:
        signals_view.print_findings(found)
    else:
        signals_view.print_signals(found)
    if check and found.findings:
        raise typer.Exit(1)


@app.command()
def compare(
    run: RunName,
    other: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="By default, the last good run like the first.")
    ] = None,
    json: Json = False,
) -> None:
    """Put two runs side by side, and show where they first differ."""
    from backtrail.api import analysis
    from backtrail.cli.compare_view import print_comparison
    from backtrail.workspace import Workspace

    with Workspace() as workspace:
        comparison = analysis.compare(workspace, run, other)
    if json:
        print_json(comparison)
    else:
        print_comparison(comparison)
