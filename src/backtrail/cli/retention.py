"""Commands that keep, erase and back up runs."""

import math
import sys
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backtrail.cli.output import Json, RunName, print_json, say
from backtrail.errors import BacktrailError
from backtrail.workspace import STALL_SECONDS, Workspace

if TYPE_CHECKING:
    from backtrail.api.retention import ForgetResult

app = typer.Typer()

_NAMES_SHOWN = 20
_OTHER_OUTBOXES = (
    "Runs that other hosts have not sent yet were not searched. "
    "If `backtrail outbox` shows any on an agent's host, run this command there too."
)
_OWN_OUTBOX = (
    "This host's outbox was not searched, because it could not be sent. "
    "`backtrail outbox --send` says why. Put that right, and run this command again."
)


@app.command()
def pin(
    run: RunName,
    off: Annotated[bool, typer.Option("--off", help="Unpin it, so that it ages as others do.")] = False,
    as_json: Json = False,
) -> None:
    """Keep a run, with its whole values, until it is unpinned."""
    from backtrail.api import retention

    with Workspace() as workspace:
        kept = retention.pin(workspace, run, not off)
    if as_json:
        print_json({"run": kept.summary.id, "pinned": kept.pinned, "vault": kept.vault})
    elif off:
        say(f"Unpinned {kept.summary.name}.")
    else:
        say(f"Pinned {kept.summary.name}.", "" if kept.vault else " Its whole values had already expired.")


@app.command()
def prune(
    now: Annotated[str | None, typer.Option(help="Act as if it were this time. It really deletes.")] = None,
    as_json: Json = False,
) -> None:
    """Remove what has grown too old. Servers and agents also do this by themselves."""
    from backtrail.api import retention

    with Workspace() as workspace:
        pruned = retention.prune(workspace, now)
    if as_json:
        print_json(pruned)
        return
    _say_counts(
        "Nothing is old enough to remove.",
        ("Runs that lost their whole values", pruned.values),
        ("Runs whose detail was sampled out", pruned.sampled),
        ("Runs whose detail expired", pruned.expired),
        ("Deleted traces that held no run", pruned.other_traces),
        ("Runs whose summary expired", pruned.summaries),
        ("Audit entries that expired", pruned.audit_entries),
    )


@app.command()
def forget(
    value: Annotated[str, typer.Argument(help="An email address, a name, a user's id or a pseudonym.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    with_audit: Annotated[
        bool, typer.Option("--audit", help="Also erase the content of audit entries that mention it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Erase the traces and whole values that mention a person. Figures stay."""
    from backtrail.api import retention

    with closing(Workspace()) as workspace:
        emptied = _empty_outbox(workspace)
        found = retention.forget(workspace, value)
        _say_mentions(found, with_audit, stderr=as_json)
        due = (
            found.runs,
            found.other_traces,
            found.summaries,
            found.labels,
            found.comments,
            found.eval_results,
            with_audit and found.audit_entries,
        )
        if any(due) and not dry_run:
            if not yes:
                _confirm()
            found = retention.forget(workspace, value, erase=True, audit=with_audit)
            say("Erased. Backups and exports made earlier still hold it.", stderr=as_json)
        if workspace.settings.url or workspace.settings.store or workspace.address_file.exists():
            say(_OTHER_OUTBOXES, stderr=as_json)
    if as_json:
        print_json(found)
    if not emptied:
        say((_OWN_OUTBOX, "yellow"), stderr=as_json)
        raise typer.Exit(1)


@app.command()
def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: Json = False,
) -> None:
    """Copy the stores while agents and servers go on writing. The keys are left out."""
    from backtrail.store.sqlite.backup import back_up
    from backtrail.store.sqlite.store import SQLiteStore

    with Workspace() as workspace:
        if not isinstance(workspace.store, SQLiteStore):
            raise BacktrailError(
                "`backup` copies the SQLite store. For ClickHouse, use its BACKUP statement."
            )
        files = back_up(workspace.store, folder)
    if as_json:
        print_json({"files": [str(file) for file in files]})
        return
    say(f"Copied {' and '.join(file.name for file in files)} to {folder}.")
    say(
        f"Its sealed values open only with the keys in {workspace.settings.keys}: keep a copy of those apart."
    )


def _empty_outbox(workspace: Workspace) -> bool:
    """Send what waits on this host, or it would arrive after the erasure. Return whether all of it went."""
    from backtrail.remote.queue import OutboxQueue
    from backtrail.remote.queued_runs import QueuedRuns
    from backtrail.remote.status import read_status

    if not workspace.outbox_folder.exists():
        return True
    with closing(OutboxQueue(workspace.outbox_folder)) as queue:
        queue.retry_refused()
        if workspace.settings.url:
            sent = workspace.deliver(math.inf, STALL_SECONDS)
            queue.truncate_log()
            with closing(QueuedRuns(workspace.outbox_folder, queue)) as queued:
                queued.tidy(kept_for=timedelta(0))  # this host's copies of known values
            return sent
    workspace.deliver(math.inf, STALL_SECONDS)
    left = read_status(workspace.outbox_folder)
    return not (left.batches or left.audit_entries)


def _say_counts(otherwise: str, *counts: tuple[str, int], stderr: bool = False) -> None:
    for line in [f"{what}: {count:,}" for what, count in counts if count] or [otherwise]:
        say(line, stderr=stderr)


def _say_mentions(found: "ForgetResult", with_audit: bool, *, stderr: bool) -> None:
    audited = "Audit entries to empty" if with_audit else "Audit entries that stay, unless you add --audit"
    _say_counts(
        "Nothing stored mentions that value.",
        ("Summaries that lose a user, a session or a tag", found.summaries),
        ("Rejection kinds and names to erase from signals", found.labels),
        ("Feedback comments to erase", found.comments),
        ("Eval results that lose a reason", found.eval_results),
        (audited, found.audit_entries),
        ("Traces to erase that are not runs", found.other_traces),
        ("Pinned runs to erase all the same", found.pinned),
        ("Runs that lose their spans and whole values", len(found.runs)),
        stderr=stderr,
    )
    for name in found.names[:_NAMES_SHOWN]:
        say(f"  {name}", stderr=stderr)
    if len(found.names) > _NAMES_SHOWN:
        say(f"  and {len(found.names) - _NAMES_SHOWN:,} more: --dry-run --json lists all", stderr=stderr)
    if found.unopened:
        say(f"Older traces searched in the index alone: {found.unopened:,}", stderr=stderr)


def _confirm() -> None:
    say("Erase these for good? [y/N]", stderr=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise BacktrailError("Nothing was erased. Answer y, or add --yes.")
