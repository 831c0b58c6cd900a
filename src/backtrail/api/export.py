"""Writes runs out for other programs, one at a time."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct

from backtrail.api.long_reads import make_room_for
from backtrail.api.registry import operation
from backtrail.api.runs import runs
from backtrail.render.formatting import printable_json
from backtrail.store.interface import StoredRun
from backtrail.trace.records import Feedback, Span, Summary
from backtrail.trace.values import encode
from backtrail.workspace import Workspace

_PAGE = 2000
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


class ExportedRun(Struct):
    spans: list[Span]
    feedback: list[Feedback]


class Exported(Struct):
    runs: int = 0
    expired: list[str] = []  # left out, having no spans any more


@operation()
def stored_run(workspace: Workspace, run: str) -> ExportedRun:
    """Return a run's spans as they are stored, with nothing derived."""
    if found := workspace.store.run(run):
        make_room_for(found.summary)
    return ExportedRun(workspace.store.spans(run), workspace.store.feedback(run, assessments=True))


def every_run(
    workspace: Workspace, limit: int, sort: str | None = None, **filters: Any
) -> Iterator[StoredRun]:
    """Yield the runs that pass the filters. A bad filter raises at once, before anything is written."""
    if sort:  # in one piece, since a run that arrived between two pages would shift the second
        return iter(runs(workspace, limit=limit, sort=sort, **filters))

    def pages(page: list[StoredRun]) -> Iterator[StoredRun]:
        while page:
            yield from page
            page = runs(workspace, limit=_PAGE, before=page[-1].cursor, **filters)

    return islice(pages(runs(workspace, limit=min(limit or _PAGE, _PAGE), **filters)), limit or None)


def write(
    workspace: Workspace, chosen: Iterable[StoredRun], form: str, stream: io.BufferedIOBase
) -> Exported:
    exported = Exported()

    def summaries() -> Iterator[Summary]:
        for run in chosen:
            exported.runs += 1
            yield run.summary

    if form == "otlp":
        _write_array(b'{"resourceSpans":[', _traces(workspace, chosen, exported), b"]}\n", stream)
    elif form == "json":
        _write_array(b"[", summaries(), b"]\n", stream)
    elif form == "jsonl":
        stream.writelines(printable_json(summary) + b"\n" for summary in summaries())
    else:
        _write_csv(summaries(), stream)
    return exported


def _traces(
    workspace: Workspace, chosen: Iterable[StoredRun], exported: Exported
) -> Iterator[dict[str, Any]]:
    from backtrail.ingest.exported import resource_spans

    for run in chosen:
        stored = stored_run(workspace, run.summary.id)
        if stored.spans:
            exported.runs += 1
            yield resource_spans(run.summary, stored.spans, stored.feedback)
        else:
            exported.expired.append(run.summary.id)


def _write_array(opening: bytes, items: Iterable[object], closing: bytes, stream: io.BufferedIOBase) -> None:
    stream.write(opening)
    for number, item in enumerate(items):
        stream.write((b",\n" if number else b"\n") + printable_json(item))
    stream.write(b"\n" + closing)


def _write_csv(summaries: Iterable[Summary], stream: io.BufferedIOBase) -> None:
    text = io.TextIOWrapper(stream, encoding="utf-8", newline="")  # type: ignore[type-var]
    try:
        table = csv.writer(text)
        table.writerow(Summary.__struct_fields__)
        table.writerows(map(_cell, msgspec.to_builtins(summary).values()) for summary in summaries)
    finally:
        text.detach()


def _cell(value: Any) -> Any:
    """Format a value for CSV, so that a spreadsheet finds no formula in it and a terminal no escape."""
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    elif isinstance(value, list | tuple | dict | bool):
        value = encode(value).decode()
    if not isinstance(value, str):
        return value
    if not value.isprintable():
        value = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in value)
    return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value
