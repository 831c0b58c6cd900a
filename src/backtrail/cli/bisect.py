"""The `bisect` command."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backtrail.cli.evals import JudgeModel, JudgeUrl
from backtrail.cli.output import Json, RunName, print_json, say
from backtrail.cli.replay import App, BaseUrl
from backtrail.render.formatting import dollars
from backtrail.workspace import Workspace

if TYPE_CHECKING:
    from backtrail.bisect.results import ExperimentResult

app = typer.Typer()

_OUTCOMES = {True: ("right", "green"), False: ("still wrong", "yellow"), None: ("not tried", "dim")}


@app.command()
def bisect(
    run: RunName,
    texts: Annotated[
        list[str] | None,
        typer.Option("--expect", metavar="TEXT", help="The right answer holds this text. Repeatable."),
    ] = None,
    checks: Annotated[
        list[str] | None,
        typer.Option("--check", metavar="YAML", help="A check as in an eval case: 'number: 42'. Repeatable."),
    ] = None,
    case: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the checks of this eval case.")
    ] = None,
    good: Annotated[
        str | None, typer.Option(metavar="RUN", help="The good run, if not the last one like it.")
    ] = None,
    code: App = None,
    base_url: BaseUrl = None,
    judge_model: JudgeModel = None,
    judge_url: JudgeUrl = None,
    live_reads: Annotated[
        bool, typer.Option("--live-reads", help="Really run the reads that have no recorded reply.")
    ] = False,
    times: Annotated[int, typer.Option(min=2, max=30, help="How many tries where the model is live.")] = 5,
    timeout: Annotated[float, typer.Option(min=0.1, max=86400, help="Seconds for one try.")] = 600,
    as_json: Json = False,
) -> None:
    """Find what made a run wrong: its code, a prompt, the model or the data. Exits 1 if none is found."""
    from backtrail.bisect import bisecting
    from backtrail.bisect.grading import read_expectations
    from backtrail.evals.judge import Judge
    from backtrail.replay.recording import Experiment

    expected = read_expectations(texts or (), checks or (), case)
    options = Experiment(base_url=base_url, live_reads=live_reads, timeout_s=timeout)
    progress = partial(_print_experiment, stderr=as_json)
    with Workspace() as workspace:
        settings = workspace.settings
        judge = Judge(settings, judge_model, judge_url or settings.judge.base_url or base_url)
        found = bisecting.bisect(
            workspace,
            run,
            expected,
            options,
            app=code,
            good=good,
            judge=judge,
            times=times,
            progress=progress,
        )
    if as_json:
        print_json(found)
    else:
        lines = [*(("note", note) for note in found.notes), ("verdict", found.verdict)]
        lines += [("cost", dollars(found.cost))] if found.cost != 0 else []
        for label, text in [*lines, ("compare", f"backtrail compare {found.good_run[:12]} {found.run[:12]}")]:
            say((f"{label}: ", "dim"), text)
    raise typer.Exit(int(found.cause is None))


def _print_experiment(result: "ExperimentResult", *, stderr: bool) -> None:
    count = f" ({result.right} of {result.tries} tries right)" if result.tries > 1 else ""
    say((f"{result.change:<6}  ", "bold"), f"{result.what}  ", _OUTCOMES[result.passed], count, stderr=stderr)
    if result.note:
        say(f"        {result.note}", stderr=stderr)
