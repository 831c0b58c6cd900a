"""Commands for this host's key folder."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from backtrail.cli.output import Json, print_json, say
from backtrail.errors import BacktrailError
from backtrail.workspace import Workspace

app = typer.Typer()
keys_app = typer.Typer(help="List the keys, rotate one, or move the reading keys off this host.")
app.add_typer(keys_app, name="keys")


@keys_app.callback(invoke_without_command=True)
def by_default(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand is None:
        list_keys(as_json)


@keys_app.command("list")
def list_keys(as_json: Json = False) -> None:
    """List the keys by id, with any that the store needs and this host lacks. Prints no secret."""
    with Workspace() as workspace:
        keys = workspace.keys
        missing = [] if workspace.settings.url else keys.missing(workspace.store.key_ids())
    if as_json:
        listed = [key._asdict() for key in keys.listed()]
        print_json({"folder": keys.folder and str(keys.folder), "keys": listed, "missing": missing})
        return
    say(f"Keys in {keys.folder or 'BACKTRAIL_TOKEN'}")
    for key in keys.listed():
        use = "makes pseudonyms" if key.kind == "hash" else "reads" if key.secret_here else "seals only"
        say(f"  {f'{key.kind}-{key.id}':<16}{'current' if key.current else 'old':<9}{use}")
    for name in missing:
        say((f"  {name:<16}missing  ", "red"), "stored data needs it: copy its files into that folder")


@keys_app.command()
def rotate(
    kind: Annotated[Literal["vault", "audit", "hash"], typer.Argument(help="Which key.")],
    as_json: Json = False,
) -> None:
    """Write new data under a new key. The old key stays, so old data is still readable."""
    from backtrail.privacy.keys import rotate_key

    with Workspace() as workspace:
        name = rotate_key(_own_folder(workspace), kind)
    if as_json:
        print_json({"current": name})
        return
    say(f"The current key is now {name}. Back up the key folder again.")
    say("Writers' tokens carry keys: give each host that has one a new token.")
    if kind == "hash":
        say("Restart running agents and servers. New pseudonyms and hashes will not match older ones.")


@keys_app.command()
def move(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Becomes a whole key folder.")],
    as_json: Json = False,
) -> None:
    """Move the reading keys out. This host goes on recording, and can no longer open what it sealed."""
    from backtrail.privacy.keys import move_reading_keys

    with Workspace() as workspace:
        moved = move_reading_keys(_own_folder(workspace), folder)
    if as_json:
        print_json({"folder": str(folder), "moved": moved})
    elif moved:
        say(f"Moved {', '.join(moved)} to {folder}, which now holds the only copy.")
        say("Take that folder off this host. To reveal or replay, set BACKTRAIL_KEYS to it.")
    else:
        say("This host holds no reading key.")


def _own_folder(workspace: Workspace) -> Path:
    if workspace.keys.folder is None:
        raise BacktrailError("This host's keys come from BACKTRAIL_TOKEN. Run this on the server's host.")
    return workspace.keys.folder
