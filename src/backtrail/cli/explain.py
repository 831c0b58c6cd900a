"""The `explain` command."""

from typing import Annotated

import typer

from backtrail.cli.output import Json, RunName, print_json, say
from backtrail.workspace import Workspace

app = typer.Typer()


@app.command()
def explain(
    run: RunName,
    judge_model: Annotated[str | None, typer.Option(help="Ask this model in place of [judge]'s.")] = None,
    judge_url: Annotated[str | None, typer.Option(help="Ask it at this address.")] = None,
    json: Json = False,
) -> None:
    """Have your own model read a run's masked session, and name the turns at fault."""
    from backtrail.api.runs import find_run
    from backtrail.evals.judge import Judge
    from backtrail.explain import explaining
    from backtrail.render.formatting import dollars

    with Workspace() as workspace:
        run_id = find_run(workspace, run).summary.id
        found = explaining.explain(workspace, run_id, Judge(workspace.settings, judge_model, judge_url))
    if json:
        print_json(found)
        return
    for place, suspect in enumerate(found.suspects, 1):
        where = f"turn {suspect.turn}" if suspect.turn else f"span {suspect.span}"
        elsewhere = f" of run {suspect.run[:12]}" if suspect.run != run_id else ""
        say((f"{place}. {where}{elsewhere}", "bold"), "  ", (suspect.cause, "cyan"), f"  {suspect.reason}")
        say(f"   “{suspect.quote}”")
        say((f"   backtrail show {suspect.run[:12]} {suspect.span}", "dim"))
    if not found.suspects:
        say("The judge named no turn that it could quote.")
    say((f"The opinion of {found.model}; cost {dollars(found.cost)}. {found.note or ''}".rstrip(), "dim"))
