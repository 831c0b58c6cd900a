"""The `reveal` command, which opens whole values."""

from itertools import takewhile
from typing import Annotated, Any

import typer

from backtrail.cli import audit
from backtrail.cli.output import Json, RunName, print_json, say
from backtrail.llm.messages import is_history
from backtrail.render.formatting import counted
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
        print("[")  # one span at a time, since together the turns' histories can take gigabytes
        for index, each in enumerate(revealed):
            print("," * bool(index), end="")
            print_json(each)
        print("]")
        return
    shown: set[int] = set()
    for each in revealed:
        say((each.name, "bold"), (f"  {each.kind} {each.span}", "dim"))
        for field in ("input", "request", "output"):
            if field in each.not_kept:
                say((f"  {field}: ", "dim"), f"not kept: {each.not_kept[field]}")
            elif (value := getattr(each, field)) is not None:
                audit.say_whole(field, _without_repeats(value, shown))


def _without_repeats(value: Any, shown: set[int]) -> Any:
    """Replace the start of a history that was shown above by a mark. Such messages are the same objects."""
    if type(value) is dict:
        return {
            key: _without_repeats(part, shown) if type(part) is list else part for key, part in value.items()
        }
    if not is_history(value):
        return value
    repeated = sum(1 for _ in takewhile(lambda message: id(message) in shown, value))
    shown.update(map(id, value[repeated:]))
    return [f"… {counted(repeated, 'message')} shown above", *value[repeated:]] if repeated else value
