"""The `migrate` command, which moves a store from SQLite to ClickHouse."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from backtrail.cli.output import Json, console, print_json, say
from backtrail.errors import BacktrailError
from backtrail.extras import needing_extra

if TYPE_CHECKING:
    from backtrail.store.migrate import Migration

app = typer.Typer()


@app.command()
def migrate(
    url: Annotated[
        str | None, typer.Argument(metavar="[URL]", help="The ClickHouse store. Default: BACKTRAIL_STORE.")
    ] = None,
    to: Annotated[str | None, typer.Option("--to", metavar="URL", help="The same as URL.")] = None,
    folder: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="Another data folder, or a backup.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Copy the SQLite store to ClickHouse, and verify the copy. Run it again to resume or catch up."""
    from backtrail.settings import load_settings
    from backtrail.store.sqlite.store import SQLiteStore

    with needing_extra("clickhouse"):
        from backtrail.store import migrate as copying
        from backtrail.store.clickhouse.store import ClickHouseStore

    settings = load_settings()
    if not (url := url or to or settings.store):
        raise BacktrailError("Name the ClickHouse store to copy to: set BACKTRAIL_STORE, or give its URL.")
    source = SQLiteStore(folder or settings.dir, settings.retention)
    if not source.database.path.is_file():
        raise BacktrailError(f"There is no {source.database.path}. Name the data folder with --from.")
    target = ClickHouseStore(url, settings.retention)
    with closing(source), closing(target), console(stderr=True).status("Copying") as status:
        report = copying.migrate(source, target, lambda so_far: status.update(_counted(so_far)[-1]))
    if as_json:
        print_json(report)
    else:
        _say_report(report, target.database.address.shown)
    if not report.ok:
        raise typer.Exit(1)


def _counted(report: "Migration") -> list[str]:
    return [
        f"{what.replace('_', ' ')}: {count.copied:,} copied, {count.found - count.copied:,} already there"
        for what, count in report.counts.items()
    ]


def _say_report(report: "Migration", target: str) -> None:
    for line in _counted(report) + report.problems:
        say(line)
    if report.ok:
        say(f"Verified: all of it is in {target}. Set BACKTRAIL_STORE to use it, and keep the same keys.")
    else:
        say("The copy differs. If something else is writing to either store, stop it and run this again.")
