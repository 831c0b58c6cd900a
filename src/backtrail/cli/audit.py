"""Defines the commands that read the audit log."""

from datetime import datetime
from textwrap import indent
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from backtrail.cli.output import Json, Limit, Since, Until, print_json, say
from backtrail.errors import Denied
from backtrail.workspace import Workspace

if TYPE_CHECKING:
    from backtrail.audit.calls import AuditedCall

app = typer.Typer()
audit_app = typer.Typer(help="Read and check the audit log of write calls.", no_args_is_help=True)
app.add_typer(audit_app, name="audit")

_STYLES = {"ok": "green", "unknown": "yellow", "error": "red"}


@app.command()
def why(
    text: Annotated[str, typer.Argument(help="An idempotency key, a target system's id, or a raw value.")],
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """Find the run and the call that a mail, a booking or another effect came from."""
    from backtrail.api import why as asking

    with Workspace() as workspace:
        causes = asking.why(workspace, text, limit and limit + 1)
    causes, more = causes[: limit or None], 0 < limit < len(causes)
    if as_json:
        print_json(causes)
    elif not causes:
        say("No write call had that key, id or value. `backtrail runs --search` looks through whole runs.")
    else:
        if not causes[0].audited:
            say("No write call matches. These calls in traces held it, and may only have read it:")
        for cause in causes:
            _say_call(cause.at, cause.outcome, cause.tool, f"run {cause.run}  span {cause.span}")
        say(("Next: ", "dim"), f"backtrail show {causes[0].run}")
    if more:
        _say_more(limit, as_json)


@audit_app.command("list")
def list_calls(
    run: Annotated[str | None, typer.Option(help="Only this run.")] = None,
    tool: Annotated[str | None, typer.Option(help="Only this tool.")] = None,
    entry: Annotated[str | None, typer.Option(help="Only the row of this entry, as CHAIN-N.")] = None,
    since: Since = None,
    until: Until = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also reads by replays and evals, erasures and expiry.")
    ] = False,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List write calls and reveals, newest first."""
    from backtrail.api.audit import audit_list

    with Workspace() as workspace:
        calls = audit_list(workspace, run, tool, since, until, limit and limit + 1, everything, entry)
    calls, more = calls[: limit or None], 0 < limit < len(calls)
    if as_json:
        print_json(calls)
    elif calls:
        for call in calls:
            _say_line(call)
    elif any((run, tool, since, until, entry)):
        say("No write call matches these filters.")
    else:
        say(
            'No write call is recorded. A tool declares that it writes with effect="write", or under [tools].'
        )
    if more:
        _say_more(limit, as_json)


@audit_app.command()
def show(
    call: Annotated[
        str | None, typer.Argument(metavar="RUN", help="A run or an idempotency key; else the newest call.")
    ] = None,
    span: Annotated[str | None, typer.Argument(help="A span's id, or the start of one.")] = None,
    as_json: Json = False,
) -> None:
    """Show write calls with their whole arguments, unmasked. Needs the audit key, and is audited."""
    from backtrail.api.audit import audit_show, open_arguments

    with Workspace() as workspace:
        calls = audit_show(workspace, call, span)
        try:
            arguments = [open_arguments(workspace, each) for each in calls]
        except Denied as denied:
            arguments = [None] * len(calls)
            say(f"Only the masked lines are shown. {denied}", stderr=True)
    opened = [(each.call, whole) for each, whole in zip(calls, arguments, strict=True)]
    if as_json:
        print_json([msgspec.structs.asdict(row) | {"arguments": whole} for row, whole in opened])
        return
    for row, whole in opened:
        _say_line(row)
        for field in ("span", "key", "effect", "agent", "user", "output"):
            if value := getattr(row, field):
                say_whole(field, value)
        if whole is not None:
            say_whole("arguments", whole)


@audit_app.command()
def verify(
    head: Annotated[str | None, typer.Option(help="A head printed earlier, to find a cut tail too.")] = None,
    as_json: Json = False,
) -> None:
    """Check that no entry was edited or removed. Needs no key. Exits 1 if a chain is broken."""
    from backtrail.api.audit import audit_verify

    with Workspace() as workspace:
        verdict = audit_verify(workspace, head)
    if as_json:
        print_json(verdict)
    elif verdict.ok:
        say(("Intact. ", "green"), f"Entries: {verdict.entries:,}. Chains: {verdict.chains:,}.")
        say(f"head {verdict.head}")
        say(("Keep the head elsewhere, and give it to a later check with --head.", "dim"))
    else:
        say(("Broken. ", "red"), "Keep this store as evidence, and compare it with a backup.")
        for problem in verdict.problems:
            say(f"  {problem}")
        if verdict.entries_at_fault:
            say(("Next: ", "dim"), f"backtrail audit list --entry {verdict.entries_at_fault[0]}")
    raise typer.Exit(0 if verdict.ok else 1)


def say_whole(label: str, value: Any) -> None:
    text = value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value)).decode()
    say((f"  {label}: ", "dim"), indent(text, "  ").removeprefix("  "), lines=True)


def _say_more(limit: int, as_json: bool) -> None:
    say((f"These are the newest {limit:,}, and there are more. --limit 0 lists all.", "dim"), stderr=as_json)


def _say_line(call: "AuditedCall") -> None:
    from backtrail.audit.calls import DAMAGE_NOTES

    remarks = [
        f"run {call.run}" if call.run else "",
        "" if call.effect or call.damage else f"by {call.user or 'retention'}",
        "after the fact" if call.after_the_fact else "",
        f"entry {' '.join(call.entries)}",
    ]
    _say_call(call.at, call.outcome, call.tool, "  ".join(filter(None, remarks)))
    if call.damage:
        say((f"  {DAMAGE_NOTES[call.damage]}", "bold red"))
    if line := "(erased)" if call.erased else call.input:
        say(f"  {line}")


def _say_call(at: datetime, outcome: str, tool: str, remarks: str) -> None:
    when = f"{at:%Y-%m-%d %H:%M:%S}Z  "
    say(when, (f"{outcome:<9}", _STYLES.get(outcome, "")), " ", (tool, "bold"), (f"  {remarks}", "dim"))
