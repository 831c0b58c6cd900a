"""The `problems`, `check` and `score` commands."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer

from backtrail.api.filters import FILTERS
from backtrail.cli.output import Agent, Json, Limit, RunName, Since, aligned, print_json, print_rows, say
from backtrail.render.formatting import counted, listed, sparkline
from backtrail.workspace import Workspace

if TYPE_CHECKING:
    from backtrail.api.problems import Problem

app = typer.Typer()
problems_app = typer.Typer()
app.add_typer(problems_app, name="problems")

ProblemId = Annotated[str, typer.Argument(metavar="ID", help="A problem's id, or the start of it.")]
_STYLES = {"regressed": "bold red", "open": "", "resolved": "green", "ignored": "dim"}


@problems_app.callback(invoke_without_command=True)
def problems(
    context: typer.Context,
    agent: Agent = None,
    env: Annotated[str | None, typer.Option(help=FILTERS["env"].help)] = None,
    since: Since = None,
    state: Annotated[
        Literal["unresolved", "regressed", "open", "resolved", "ignored"] | None,
        typer.Option(help="Only problems in this state."),
    ] = None,
    sort: Annotated[
        Literal["runs", "users", "last", "first"], typer.Option(help="The most, or the latest, come first.")
    ] = "runs",
    limit: Limit = 100,
    json: Json = False,
) -> None:
    """List the groups of runs that went wrong in the same way, and resolve them."""
    from backtrail.api import problems as api

    if context.invoked_subcommand:
        return
    with Workspace() as workspace:
        if not api.examine_new_runs(workspace):
            say((api.NOT_ALL_EXAMINED, "yellow"), stderr=True)
        found = api.problems(
            workspace, agent=agent, env=env, since=since, state=state, sort=sort, limit=limit
        )
    if json:
        print_json(found)
    elif found:
        _print_table(found)
        if len(found) == limit:
            say(("These are the first problems. --limit 0 lists all.", "dim"))
    else:
        say("No problem fits these filters." if any((agent, env, since, state)) else "No run has a problem.")


@problems_app.command()
def show(id: ProblemId, json: Json = False) -> None:
    """Show one problem, with its newest runs."""
    from backtrail.api.problems import problem

    with Workspace() as workspace:
        found = problem(workspace, id)
    if json:
        print_json(found)
        return
    _print_table([found])
    versions = [*([f"code {found.version}"] if found.version else []), *found.models, *found.prompts]
    say(
        f"First seen on {found.first_at:%Y-%m-%d %H:%M} UTC",
        f", with {listed(versions)}" * bool(versions),
        ".",
    )
    say("Newest runs: ", " ".join(run[:8] for run in found.examples))
    say((f"backtrail runs --where problem:{found.id}", "dim"))


@problems_app.command()
def resolve(id: ProblemId, json: Json = False) -> None:
    """Mark a problem as fixed. If a later run has it, it is regressed."""
    _mark(id, "resolved", json)


@problems_app.command()
def ignore(id: ProblemId, json: Json = False) -> None:
    """Keep counting a problem, but list it last and never post it."""
    _mark(id, "ignored", json)


@problems_app.command()
def reopen(id: ProblemId, json: Json = False) -> None:
    """Make a problem open again."""
    _mark(id, "open", json)


@app.command()
def check(
    where: Annotated[str | None, typer.Option(help=FILTERS["where"].help)] = None,
    since: Since = None,
    name: Annotated[str | None, typer.Option(help="Only the check with this name.")] = None,
    json: Json = False,
) -> None:
    """Apply the checks in backtrail.toml to stored runs. Exit 1 if one fails or cannot be made."""
    from backtrail.evals.stored_runs import check_past_runs

    with Workspace() as workspace:
        result = check_past_runs(workspace, where, since, name)
    if json:
        print_json(result)
    else:
        for each in result.examples:
            style = "red" if each.outcome == "failed" else "yellow"
            say((f"{each.run[:8]} {each.check} {each.outcome}: ", style), each.reason)
        say(f"Checked {counted(result.checked, 'run')}: {result.failed:,} failed.")
        if result.unknown:
            say(
                (
                    f"On {counted(result.unknown, 'run')} a check could not be made.",
                    "yellow",
                )
            )
        if result.skipped:
            say((f"Left out {counted(result.skipped, 'run')}: still running, or without detail.", "dim"))
    if result.failed or result.unknown:
        raise typer.Exit(1)


@app.command(context_settings={"ignore_unknown_options": True})  # so that a value may be negative
def score(
    run: RunName,
    name: str,
    value: float,
    of: Annotated[float | None, typer.Option(help="The highest possible value.")] = None,
) -> None:
    """Score a run. A later score of the same name replaces it."""
    from backtrail.api.feedback import add_score, run_id_of

    with Workspace() as workspace:
        add_score(workspace, run_id := run_id_of(workspace, run), name, value, of)
    say(f"Scored the run {run_id[:8]}.")


def _mark(id: str, state: Literal["resolved", "ignored", "open"], json: bool) -> None:
    from backtrail.api.problems import mark_problem

    with Workspace() as workspace:
        marked = mark_problem(workspace, id, state)
    if json:
        print_json(marked)
    else:
        say((f"{state.capitalize()}: ", "bold"), marked.title)


def _print_table(found: "list[Problem]") -> None:
    rows = [[(heading, "dim") for heading in ("id", "state", "14 days", "last (UTC)", "runs", "users")]]
    rows += [
        [
            (each.id, ""),
            (each.state, _STYLES[each.state]),
            (sparkline(each.trend), "dim"),
            (f"{each.last_at:%Y-%m-%d %H:%M}", ""),
            (f"{each.runs:,}", "bold"),
            (f"{each.users:,}" if each.users else "-", ""),
        ]
        for each in found
    ]
    titles = [[(" problem", "dim")], *([(f" {each.agent}: ", "dim"), (each.title, "")] for each in found)]
    print_rows([*row, *title] for row, title in zip(aligned(rows, left=4), titles, strict=True))
