"""The `runs` and `show` commands."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from backtrail.api.filters import GROUP_BY_HELP
from backtrail.cli.output import (
    Json,
    Limit,
    RunName,
    Sort,
    aligned,
    any_given,
    filter_options,
    print_json,
    print_rows,
    say,
    width,
)
from backtrail.workspace import Workspace

if TYPE_CHECKING:
    from backtrail.cli.tree import Row
    from backtrail.store.interface import RunGroup, StoredRun

app = typer.Typer()

_LONGEST_NAME = 44


@app.command()
@filter_options
def runs(
    sort: Sort = None,
    group_by: Annotated[str | None, typer.Option(help=GROUP_BY_HELP)] = None,
    limit: Limit = 50,
    as_json: Json = False,
    **filters: Any,
) -> None:
    """List runs, newest first, or give figures for groups of them."""
    from backtrail.api import runs as api

    with Workspace() as workspace:
        if group_by:
            groups = api.run_groups(workspace, group_by=group_by, sort=sort, limit=limit, **filters)
            document: list[Any] = groups
        else:
            found = api.runs(workspace, sort=sort, limit=limit, **filters)
            document = [run.summary for run in found]
    if as_json:
        print_json(document)
    elif document:
        print_rows(_group_table(group_by, groups) if group_by else _run_table(found))
        if len(document) == limit:
            which = "first" if sort or group_by else "newest"
            say((f"These are the {which} {limit}. --limit 0 lists all.", "dim"), stderr=True)
    elif filters["search"] or filters["where"]:
        say("No run fits these filters. Words are searched only in runs whose detail is still kept.")
    elif any_given(filters):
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
    from backtrail.api import runs as api
    from backtrail.errors import Expired

    with Workspace() as workspace:
        view = api.show(workspace, run)
    if span and view.gone:
        raise Expired(view.gone)
    chosen = api.find_span(view.spans, span) if span else None
    if as_json:
        print_json(chosen or view)
        return
    from backtrail.cli import tree

    print_rows(
        tree.span_rows(chosen, width())
        if chosen
        else tree.run_rows(view, width(), ids=ids, everything=everything)
    )


def _run_table(found: list["StoredRun"]) -> list["Row"]:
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
    rows = aligned(rows, left=3)
    spare = width() - sum(len(text) for text, _ in rows[0]) - 1
    questions = ["question", *(run.summary.question or "" for run in found)]
    return [
        [*row, (f" {clipped(question, spare)}" if spare >= 12 else "", "dim")]
        for row, question in zip(rows, questions, strict=True)
    ]


def _group_table(field: str, groups: list["RunGroup"]) -> list["Row"]:
    from backtrail.render.formatting import clipped
    from backtrail.render.groups import GROUP_HEADINGS, group_figures

    rows: list[Row] = [[(heading, "dim") for heading in (field, *GROUP_HEADINGS)]]
    for group in groups:
        key = ("(none)", "dim") if group.key is None else (clipped(str(group.key), _LONGEST_NAME), "")
        rows.append([key, *((figure, "") for figure in group_figures(group))])
    return aligned(rows, left=1)
