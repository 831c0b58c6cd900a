"""The `outbox` command, which shows what this host has yet to send."""

import math
from contextlib import closing
from typing import Annotated

import typer

from backtrail.cli.output import Json, print_json, say
from backtrail.errors import BacktrailError
from backtrail.workspace import STALL_SECONDS, Workspace

app = typer.Typer()


@app.command()
def outbox(
    send: Annotated[bool, typer.Option("--send", help="Send it now, refused batches included.")] = False,
    drop_refused: Annotated[
        bool, typer.Option("--drop-refused", help="Give up the batches that the server refused.")
    ] = False,
    json: Json = False,
) -> None:
    """Show what waits on this host for the server. Exits 1 if something is stuck."""
    from backtrail.remote.queue import OutboxQueue
    from backtrail.remote.status import problems_of, read_status, summary_of

    with closing(Workspace()) as workspace:
        if send and not (workspace.settings.url or workspace.settings.store):
            raise BacktrailError("There is nowhere to send to. Set BACKTRAIL_URL and BACKTRAIL_TOKEN.")
        if workspace.outbox_folder.exists():
            with closing(OutboxQueue(workspace.outbox_folder)) as queue:
                if drop_refused:
                    queue.drop_refused()
                if send:
                    queue.retry_refused()
        sent = not send or workspace.deliver(math.inf, STALL_SECONDS)
        backlog = read_status(workspace.outbox_folder)
    problems = problems_of(backlog)
    if json:
        print_json(backlog)
    else:
        say(summary_of(backlog))
        for problem in problems:
            say((problem, "yellow"))
    if problems or not sent:
        raise typer.Exit(1)
