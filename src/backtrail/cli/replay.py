"""The `replay` command."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from backtrail.cli.output import Json, RunName, print_json, say
from backtrail.errors import BacktrailError
from backtrail.render.formatting import dollars
from backtrail.workspace import Workspace

if TYPE_CHECKING:
    from backtrail.replay.results import Replay, ReplayStep

app = typer.Typer()

App = Annotated[
    str | None,
    typer.Option(
        "--app", metavar="MODULE:FUNCTION", help="The agent's code, unless backtrail.toml lists it."
    ),
]
Model = Annotated[str | None, typer.Option(help="Ask this model, live.")]
Prompts = Annotated[
    list[str] | None,
    typer.Option(
        "--prompt", help="Ask the model live with this prompt: v7, classify=v7 or a file. Repeatable."
    ),
]
BaseUrl = Annotated[str | None, typer.Option(help="Where the model is, such as http://localhost:11434/v1.")]
LiveModel = Annotated[bool, typer.Option("--live-model", help="Ask the agent's own model, live.")]
LiveReads = Annotated[
    bool, typer.Option("--live-reads", help='Really run the tools that have effect="read".')
]

_STYLES = {"same": "green", "different": "yellow", "diverged": "red", "not reached": "dim"}


@app.command()
def replay(
    run: RunName,
    code: App = None,
    model: Model = None,
    prompts: Prompts = None,
    base_url: BaseUrl = None,
    live_model: LiveModel = False,
    live_reads: LiveReads = False,
    start: Annotated[
        str | None,
        typer.Option("--from", metavar="SPAN", help="Stay recorded up to this span, and go live after it."),
    ] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Change an argument of that call. Repeatable."),
    ] = None,
    reply: Annotated[str | None, typer.Option(metavar="TEXT", help="Change what that call returns.")] = None,
    no_code: Annotated[
        bool, typer.Option("--no-code", help="Give each recorded turn to the model, and run no code.")
    ] = False,
    times: Annotated[int, typer.Option(min=1, max=100, help="How many tries, for a model that varies.")] = 1,
    timeout: Annotated[float, typer.Option(min=0.1, max=86400, help="Seconds for one try.")] = 600,
    as_json: Json = False,
) -> None:
    """Run a run again on its recorded tool replies, with no side effects. Exits 1 unless it is the same."""
    from backtrail import malloc
    from backtrail.replay import replaying
    from backtrail.replay.recording import Experiment
    from backtrail.replay.starting_point import StartingPoint

    if arguments and reply is not None:
        raise BacktrailError("--set and --reply exclude each other. Leave one out.")
    if start == "" or (start is None and (arguments or reply is not None)):
        raise BacktrailError("Name the call with --from SPAN. `backtrail show RUN --ids` lists the spans.")
    point = StartingPoint(start, arguments or (), reply) if start else None
    experiment = Experiment(
        model=model,
        prompts=tuple(prompts or ()),
        base_url=base_url,
        live_model=live_model,
        live_reads=live_reads,
        timeout_s=timeout,
    )
    malloc.release_large_blocks()
    with Workspace() as workspace:
        found = replaying.replay(
            workspace,
            run,
            experiment,
            app=code,
            no_code=no_code,
            start=point,
            times=times,
            progress=_show_progress,
        )
    if as_json:
        print_json(found)
    else:
        _print(found, live=experiment.asks_model or bool(point))
    raise typer.Exit(int(found.result != "same"))


def _show_progress(done: int, turns: int, cost: float | None) -> None:
    line = f"turn {done} of {turns}, cost {dollars(cost)}"
    if sys.stderr.isatty():
        line = f"\r\x1b[K{line if done < turns else ''}"
    print(line, end="" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


def _print(found: "Replay", *, live: bool) -> None:
    for step in found.steps:
        _print_step(step)
    if divergence := found.divergence:
        say(("diverged: ", "red"), divergence.what)
        for label, call in (("  called    ", divergence.call), ("  recorded  ", divergence.nearest)):
            if call:
                say((label, "dim"), call)
    say("result: ", (found.result, f"bold {_STYLES[found.result]}"))
    for number_of_try, attempt in enumerate(found.tries if len(found.tries) > 1 else (), 1):
        scores = [str(score) for step in attempt.steps for score in step.scores]
        say(
            f"  try {number_of_try}  ",
            (attempt.result, _STYLES[attempt.result]),
            *(f"  {each}" for each in scores),
        )
    lines: list[tuple[str, str]] = [("scored", found.scored or "")]
    lines += [("changed since", call) for call in found.changed_data]
    lines += [("refused", what) for what in found.refusals] + [("note", note) for note in found.notes]
    lines += [("verdict", found.verdict), ("next", found.next or "")]
    lines += [("cost", dollars(found.total_cost) if live else "")]
    lines += [("compare", f"backtrail compare {found.original[:12]} {found.name}")]
    for label, text in lines:
        if text:
            say((f"{label}: ", "dim"), text)


def _print_step(step: "ReplayStep") -> None:
    """Print a step. If its scores changed, they are shown in place of its result."""
    parts = [str(score) for score in step.scores]
    if not any(score.now != score.was for score in step.scores) or step.result == "diverged":
        parts.insert(0, step.result)
    title = f"{step.number} {step.name}" if step.number else step.name
    say((title, "bold"), "  ", (", ".join(parts), _STYLES[step.result]))
    for difference in step.differences:
        say(f"    {difference}")
