"""The `import` and `export` commands."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

import typer

from backtrail import malloc
from backtrail.cli.output import (
    Json,
    Limit,
    Sort,
    any_given,
    console,
    filter_options,
    inert,
    print_json,
    say,
)
from backtrail.errors import BacktrailError
from backtrail.render.formatting import counted

if TYPE_CHECKING:
    from backtrail.ingest.files.importer import Imported

app = typer.Typer()

_SUFFIXES = (".gz", ".csv", ".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".traj", ".txt")
_STANDARD_INPUT = Path("-")
_SKIPPED_SHOWN = 20


@app.command("import")
def import_files(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Plain or gzipped; - is standard input.")
    ],
    agent: Annotated[
        str | None, typer.Option(help="The agent's name. By default the one in the file, or the file's name.")
    ] = None,
    json: Json = False,
) -> None:
    """Import chat transcripts, coding agents' logs, or traces from OTLP, Langfuse, LangSmith or MLflow."""
    from backtrail.ingest.files.importer import Importer
    from backtrail.workspace import Workspace

    for path in files:
        if path != _STANDARD_INPUT and path.is_dir():
            raise BacktrailError(f"{path} is a folder. Name the files in it, as in {path / '*.json*'}.")
        if path != _STANDARD_INPUT and not os.access(path, os.R_OK):
            raise BacktrailError(f"Cannot read the file {path}. Check its name and permissions.")
    malloc.release_large_blocks()
    with Workspace() as workspace:
        importer = Importer(workspace, agent)
        for path in files:
            with _opened(path) as file:
                importer.read(file, str(path), _default_agent(path))
    imported = importer.result
    if json:
        print_json(imported)
    else:
        _report(imported)
    if not imported.runs:
        why = f": {imported.skipped[0].why}" if imported.skipped else ""
        raise BacktrailError(f"Nothing was imported{why}. docs/import.md describes the formats.")


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    from rich.progress import wrap_file

    with nullcontext(sys.stdin.buffer) if path == _STANDARD_INPUT else path.open("rb") as file:
        if sys.stderr.isatty() and path.is_file():
            label = inert(path.name).replace("[", "(")
            size = path.stat().st_size
            with wrap_file(
                file, size, description=label, console=console(stderr=True), transient=True
            ) as shown:
                yield io.BufferedReader(cast(io.RawIOBase, shown))
        else:
            yield cast(io.BufferedReader, file)


def _default_agent(path: Path) -> str:
    while path.suffix.lower() in _SUFFIXES:
        path = path.with_suffix("")
    return "imported" if path == _STANDARD_INPUT else path.name


def _report(imported: "Imported") -> None:
    for skipped in imported.skipped[:_SKIPPED_SHOWN]:
        say(("Skipped ", "yellow"), f"{skipped.where}: {skipped.why}", stderr=True)
    if more := imported.skipped[_SKIPPED_SHOWN:]:
        say(("Skipped ", "yellow"), f"{len(more):,} more. Use --json to list them all.", stderr=True)
    if imported.runs:
        left_out = f", skipped {counted(len(imported.skipped), 'record')}" if imported.skipped else ""
        say(f"Imported {counted(len(imported.runs), 'run')}{left_out}.")
        say(
            "See them with ",
            ("backtrail runs", "bold"),
            " and ",
            (f"backtrail show {imported.runs[0][:8]}", "bold"),
        )


@app.command()
@filter_options
def export(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="By default, all runs.")
    ] = None,
    format: Annotated[
        Literal["otlp", "csv", "jsonl"] | None,
        typer.Option(help="otlp: whole runs. csv, jsonl: summaries. The default follows --output's suffix."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write, in place of standard output.")
    ] = None,
    sort: Sort = None,
    limit: Limit = 0,
    json: Json = False,
    **filters: Any,
) -> None:
    """Export masked runs as OTLP JSON, or their summaries as CSV or JSON Lines."""
    from backtrail.api import export as exporting
    from backtrail.api.runs import find_run
    from backtrail.workspace import Workspace

    if names and any_given(filters):
        raise BacktrailError("Either name the runs, or pick them with filters.")
    by_suffix = {".csv": "csv", ".jsonl": "jsonl"}.get(output.suffix.lower() if output else "", "otlp")
    form = format or by_suffix
    if json and not output and form != "otlp":
        form = "json"
    with Workspace() as workspace:
        if names:
            chosen = iter(
                {run.summary.id: run for run in (find_run(workspace, name) for name in names)}.values()
            )
        else:
            chosen = exporting.every_run(workspace, limit, sort, **filters)
        with _output_file(output) as stream:
            exported = exporting.write(workspace, chosen, form, stream)
    if exported.expired:
        say(
            f"Left out {counted(len(exported.expired), 'run')} whose detail has expired.",
            stderr=True,
        )
    if output and json:
        print_json(exported)
    elif output:
        say(f"Exported {counted(exported.runs, 'run')} to {output}.")


@contextmanager
def _output_file(path: Path | None) -> Iterator[io.BufferedIOBase]:
    """Open the file to export to. If the export fails, an existing file of that name stays as it was."""
    if path is None:
        yield cast(io.BufferedIOBase, sys.stdout.buffer)
        return
    draft = path.with_name(f".{path.name}.part") if path.is_file() and not path.is_symlink() else path
    try:
        with draft.open("wb") as stream:
            yield stream
        if draft != path:
            draft.replace(path)
    except OSError as error:
        raise BacktrailError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error
    finally:
        if draft != path:
            draft.unlink(missing_ok=True)
