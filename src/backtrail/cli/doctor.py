"""Defines the `doctor` command."""

import re
from collections import Counter
from typing import Literal

import typer
from msgspec import Struct

from backtrail.cli.output import Json, print_json, say
from backtrail.errors import BacktrailError
from backtrail.settings import FILE_NAME
from backtrail.workspace import Workspace

app = typer.Typer()

_ADVICE = {
    "queue_full": "The agent made spans faster than they could be stored. Raise BACKTRAIL_QUEUE_MB.",
    "store_unavailable": "A process ended while the store could not be written.",
    "too_large": "Make the exporter send smaller batches (OTEL_BSP_MAX_EXPORT_BATCH_SIZE).",
    "unreadable": "The exporter's log has the server's reason.",
    "held_a_credential": "It was found after they were sealed, and no key here could open them to remove it.",
    "unread_confidential_text": "They may quote a confidential reply that could not be read in full.",
    "masking_failed": "They are kept as size and hash only.",
}


class Diagnosis(Struct, kw_only=True):
    settings_file: str | None
    dir: str
    keys: str
    store: str
    worker: Literal["process", "thread"]
    thread_reason: str | None
    runs: int | None = None
    runs_with_detail: int | None = None
    trace_bytes: int | None = None
    vault_bytes: int | None = None
    last_run: str | None = None
    outbox: str | None = None
    lost: dict[str, int] = {}
    missing_keys: list[str] = []
    problems: list[str] = []


@app.command()
def doctor(as_json: Json = False) -> None:
    """Say where data goes, whether that works, and what was lost. Exits 1 if something is broken now."""
    with Workspace() as workspace:
        found = _diagnose(workspace)
    if as_json:
        print_json(found)
    else:
        _report(found)
    raise typer.Exit(1 if found.problems else 0)


def _diagnose(workspace: Workspace) -> Diagnosis:
    from backtrail.store.loss_files import noted_losses
    from backtrail.worker.launch import reason_for_thread

    settings = workspace.settings
    file = settings.project / FILE_NAME
    reason = reason_for_thread(settings)
    found = Diagnosis(
        worker="thread" if reason else "process",
        thread_reason=reason,
        settings_file=str(file) if file.exists() else None,
        dir=str(settings.dir),
        keys=str(settings.keys),
        store=re.sub(
            r"//.*@|\?.*",
            lambda hidden: "//" * (hidden[0][0] == "/"),
            settings.url or settings.store or "SQLite",
        ),
        lost=noted_losses(settings.dir),
    )
    if settings.disabled:
        found.problems.append("BACKTRAIL_DISABLED is on, so nothing is recorded.")
    for check in (_check_store, _check_outbox):
        try:
            check(workspace, found)
        except BacktrailError as error:
            found.problems.append(str(error))
    return found


def _check_store(workspace: Workspace, found: Diagnosis) -> None:
    from backtrail.api.health import store_stats
    from backtrail.errors import Denied

    remote = bool(workspace.settings.url)
    try:
        held = store_stats(workspace)
    except Denied:
        if remote:  # a writer's token reads nothing; if it is a bad one, the outbox says so
            return
        raise
    found.runs, found.runs_with_detail = held.usage.runs, held.usage.runs_with_detail
    found.trace_bytes, found.vault_bytes = held.usage.trace_bytes, held.usage.vault_bytes
    found.last_run, found.missing_keys = held.last_run, held.missing_keys
    found.lost = Counter(held.losses) + Counter(found.lost if remote else {})
    if held.missing_keys:
        found.problems.append(
            f"Missing keys: {', '.join(held.missing_keys)}. What was written under them cannot be revealed, "
            "replayed or found by a raw value. Set BACKTRAIL_KEYS to the folder that holds them."
        )
    if not remote:
        workspace.store.check()


def _check_outbox(workspace: Workspace, found: Diagnosis) -> None:
    from backtrail.remote.status import problems_of, read_status, summary_of

    if workspace.settings.url or workspace.outbox_folder.exists():
        backlog = read_status(workspace.outbox_folder)
        found.outbox = summary_of(backlog)
        found.problems += problems_of(backlog)


def _report(found: Diagnosis) -> None:
    from backtrail.render.outline import size

    held = None
    if found.runs is not None:
        held = f"{found.runs:,}, of which {found.runs_with_detail:,} with their detail"
    disk = found.trace_bytes and f"traces {size(found.trace_bytes)}, vault {size(found.vault_bytes or 0)}"
    for label, text in (
        ("settings", found.settings_file or f"no {FILE_NAME}"),
        ("data", found.dir),
        ("keys", found.keys),
        ("store", found.store),
        ("worker", f"on a thread, as {found.thread_reason}" if found.thread_reason else "a child process"),
        ("runs", held),
        ("last run", found.last_run),
        ("on disk", disk),
        ("outbox", found.outbox),
        ("lost", None if found.lost else "nothing"),
    ):
        if text:
            say((f"{label:<9}", "dim"), text)
    for reason, count in sorted(found.lost.items()):
        what, _, why = reason.partition("_")
        lost = f"{count:,} {what}: {why.replace('_', ' ')}. "
        say((f"{'lost':<9}", "dim"), (lost, "yellow"), _ADVICE.get(why, ""))
    for problem in found.problems:
        say((f"{'problem':<9}", "bold red"), problem)
