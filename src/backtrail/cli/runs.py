"""`runs` and `show`."""

from typing import TYPE_CHECKING, Annotated

import typer

from backtrail.cli.output import Agent, Json, Limit, RunName, Since, Until, print_json, print_rows, say, width
from backtrail.workspace import Workspace

if TYPE_CHECKING:
    from backtrail.cli.tree import Row
    from backtrail.store.interface import StoredRun

app = typer.Typer()

_LONGEST_NAME = 44


@app.command()
def runs(
    agent: Agent = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only failed runs.")] = False,
    stop: Annotated[str | None, typer.Option(help="Only this stop reason, such as error or loop.")] = None,
    since: Since = None,
    until: Until = None,
    search: Annotated[
        str | None, typer.Option(help="Words in the previews, or a raw personal value.")
    ] = None,
    env: Annotated[str | None, typer.Option(help="Only this environment.")] = None,
    version: Annotated[str | None, typer.Option(help="Only this version of the code.")] = None,
    session: Annotated[str | None, typer.Option(help="Only this session.")] = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List runs, newest first."""
    from backtrail.api import runs as asked

    filters = {"agent": agent, "stop": stop, "since": since, "until": until, "search": search}
    filters |= {"env": env, "version": version, "session": session}
    with Workspace() as workspace:
        found = asked.runs(workspace, failed=failed or None, limit=limit, **filters)
    if as_json:
        print_json([run.summary for run in found])
    elif found:
        print_rows(_table(found))
        if len(found) == limit:
            say((f"These are the newest {limit}. --limit 0 lists all.", "dim"), stderr=True)
    elif failed or any(filters.values()):
        say("No run fits these filters.")
    else:
        say("No run is stored yet. Record an agent, or try `backtrail import FILE` or `backtrail demo`.")


@app.command()
def show(
    run: RunName,
    span: Annotated[str | None, typer.Argument(help="A span's id, the start of one, or its name.")] = None,
    ids: Annotated[bool, typer.Option("--ids", help="Give each span's id.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Unfold spans of other kinds, such as HTTP.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a run's suspects and tree, or one span whole."""
    from backtrail.api import runs as asked
    from backtrail.errors import Expired

    with Workspace() as workspace:
        view = asked.show(workspace, run)
    if span and view.gone:
        raise Expired(view.gone)
    chosen = asked.find_span(view.spans, span) if span else None
    if as_json:
        print_json(chosen or view)
        return
    from backtrail.cli import tree

    print_rows(
        tree.span_rows(chosen, width())
        if chosen
        else tree.run_rows(view, width(), ids=ids, everything=everything)
    )


def _table(found: list["StoredRun"]) -> list["Row"]:
    from backtrail.cli.tree import TONES, stop_part
    from backtrail.render.formatting import clipped, dollars, seconds

    rows: list[Row] = [
        [(heading, "dim") for heading in ("run", "UTC", "stop", "turns", "calls", "took", "cost")]
    ]
    for run in found:
        summary = run.summary
        name = summary.name if len(summary.name) <= _LONGEST_NAME else "…" + summary.name[1 - _LONGEST_NAME :]
        trouble = summary.rejections + summary.tool_errors
        rows.append(
            [
                (name, "bold" if summary.failed else ""),
                (f"{run.at:%H:%M}", ""),
                ("WRONG", TONES["bad"]) if summary.wrong else stop_part(summary),
                (str(summary.turns), ""),
                (f"{summary.tool_calls}{'!' if trouble else ' '}", "yellow" if trouble else ""),
                ("-" if summary.duration_s is None else seconds(summary.duration_s), ""),
                ("-" if summary.cost is None else dollars(summary.cost), ""),
            ]
        )
    widths = [max(len(row[column][0]) for row in rows) for column in range(len(rows[0]))]
    spare = width() - sum(widths) - len(widths) - 1
    questions = ["question", *(run.summary.question or "" for run in found)]
    return [
        [
            *(
                ((text.ljust(room) if column < 3 else text.rjust(room)) + " ", style)
                for column, ((text, style), room) in enumerate(zip(row, widths, strict=True))
            ),
            (f" {clipped(question, spare)}" if spare >= 12 else "", "dim"),
        ]
        for row, question in zip(rows, questions, strict=True)
    ]
