"""The `mask` command, which shows how a text or a file would be masked."""

import gzip
import sys
import zlib
from collections.abc import Iterator
from contextlib import suppress
from json import detect_encoding, loads
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from backtrail.cli.output import Json, inert, print_json
from backtrail.errors import BacktrailError

app = typer.Typer()

_STANDARD_INPUT = Path("-")


@app.command()
def mask(
    file: Annotated[
        Path, typer.Argument(help="Text, JSON or JSON Lines, plain or .gz; - is standard input.")
    ] = _STANDARD_INPUT,
    text: Annotated[str | None, typer.Option(help="Mask this text instead of a file.")] = None,
    json: Json = False,
) -> None:
    """Show what a text or file would become. Each record of JSON Lines is masked on its own."""
    from backtrail.privacy.known_values import KnownValues
    from backtrail.trace.values import snapshot
    from backtrail.workspace import Workspace

    masker, values = Workspace().masker, []
    for record, is_json in _records(_read(file)) if text is None else [(text, False)]:
        scan, memory = masker.scan(snapshot(record)[0]), KnownValues()
        memory.learn(scan)
        masked = masker.mask(scan, memory).json
        if json:
            values.append(msgspec.Raw(masked))
        else:
            shown = masked.decode() if is_json else msgspec.json.decode(masked).removesuffix("\n")
            sys.stdout.write(inert(shown, lines=True) + "\n")
    if json:
        print_json(values)


def _read(file: Path) -> str:
    try:
        data = sys.stdin.buffer.read() if file == _STANDARD_INPUT else file.read_bytes()
        data = gzip.decompress(data) if file.suffix.lower() == ".gz" else data
        return data.decode(detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except (OSError, EOFError, zlib.error) as error:
        raise BacktrailError(f"Cannot read {file}: {error}. To mask a text, give it with --text.") from error
    except UnicodeError as error:
        raise BacktrailError(f"{file} is not UTF-8 text: save it in that encoding.") from error


def _records(content: str) -> Iterator[tuple[Any, bool]]:
    """Yield each record and whether it is JSON. Plain text is one record, since a value may span lines."""
    lines = [line for line in content.split("\n") if line.strip()]
    if lines and _parsed(lines[0])[1]:
        yield from map(_parsed, lines)
    elif lines:
        yield _parsed(content)


def _parsed(text: str) -> tuple[Any, bool]:
    with suppress(ValueError, RecursionError):
        return loads(text), True
    return text, False
