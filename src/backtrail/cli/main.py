"""The `backtrail` command. Exit status: 0; 1 for a negative result; 2 for bad usage or input."""

import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from backtrail.cli.output import say
from backtrail.errors import BacktrailError, Expired

_MODULES = (
    *(
        "demo",
        "runs",
        "conversation",
        "problems",
        "analysis",
        "explain",
        "replay",
        "bisect",
        "evals",
        "feedback",
        "files",
    ),
    *("serve", "masking", "vault", "keys", "audit", "retention", "outbox", "migrate", "doctor"),
)

app = typer.Typer(
    help="Record an AI agent's run as a tree of decisions, find the wrong step, and replay it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in _MODULES:
    app.add_typer(import_module(f"backtrail.cli.{module}").app)


def _say_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(version("backtrail"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_say_version, is_eager=True, help="Print Backtrail's version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="backtrail")
    except BacktrailError as error:
        say(str(error), stderr=True, lines=True)
        sys.exit(1 if isinstance(error, Expired) else 2)
