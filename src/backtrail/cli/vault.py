"""The `reveal` command, which opens whole values."""

from typing import Annotated

import typer

from backtrail.cli import audit
from backtrail.cli.output import Json, RunName, print_json, say
from backtrail.workspace import Workspace

app = typer.Typer()


@app.command()
def reveal(
    run: RunName,
    span: Annotated[str | None, typer.Argument(help="A span's id, the start of one, or its name.")] = None,
    as_json: Json = False,
) -> None:
    """Show whole inputs and outputs, unmasked. Needs the vault key, and is audited."""
    from backtrail.api import vault

    with Workspace() as workspace:
        revealed = vault.reveal(workspace, run, span)
    if as_json:
        print_json(revealed)
        return
    for each in revealed:
        say((each.name, "bold"), (f"  {each.kind} {each.span}", "dim"))
        for field in ("input", "request", "output"):
            if field in each.not_kept:
                say((f"  {field}: ", "dim"), f"not kept: {each.not_kept[field]}")
            elif (value := getattr(each, field)) is not None:
                audit.say_whole(field, value)
