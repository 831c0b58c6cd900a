"""Reads `--from`, `--set` and `--reply`, and marks in a recording where the replay goes live."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec import structs

from backtrail.api.runs import find_span
from backtrail.errors import BacktrailError
from backtrail.replay.edits import read_value
from backtrail.replay.matching import alike
from backtrail.replay.original import Original
from backtrail.replay.recording import RecordedCall, Recording, Start
from backtrail.trace.records import Span
from backtrail.trace.values import as_dict, decode, encode

_ARGUMENT_FIELDS = ("arguments", "input", "args")  # of a tool call, as providers and frameworks name them


class StartingPoint(NamedTuple):
    """The options as they were typed."""

    span: str
    arguments: Sequence[str] = ()  # each `NAME=VALUE`
    reply: str | None = None


def start_at(original: Original, recording: Recording, point: StartingPoint, live_reads: bool) -> Recording:
    """Return a copy of the recording that starts there. Raises if that change cannot be made."""
    chosen, spans = find_span(original.tree, point.span), {span.id: span for span in original.tree}
    places = {call.span: place for place, call in enumerate(recording.calls)}
    is_changed = bool(point.arguments) or point.reply is not None
    if is_changed and chosen.kind != "tool":
        raise BacktrailError(
            f"--set and --reply change a call of a tool or retriever, and {chosen.name} is not one. "
            "`backtrail show RUN --ids` lists the calls."
        )
    within = (span for span in places if chosen in _with_parents(spans[span], spans))
    if (found := next(within, None)) is None or (is_changed and found != chosen.id):
        raise BacktrailError(
            f"{chosen.name} holds no call that a replay intercepts. Start from the model's turn before it."
        )
    target, *around = (span for span in _with_parents(spans[found], spans) if span.id in places)
    for span in [target, *around] if point.arguments else around:
        _check_may_run(span, live_reads)
    start = Start(live_from=places[[target, *around][-1].id], place=places[found], reply=point.reply)
    calls = recording.calls.copy()
    if point.arguments:
        _change_arguments(calls, start, target, point.arguments)
    return structs.replace(recording, calls=calls, start=start)


def _with_parents(span: Span, spans: dict[str, Span]) -> Iterator[Span]:
    yield span
    while span.parent:
        yield (span := spans[span.parent])


def _check_may_run(span: Span, live_reads: bool) -> None:
    if span.kind != "tool":
        return
    if span.effect != "read":
        raise BacktrailError(
            f"{span.name} would have to run, and a replay runs only the tools that are declared as reads. "
            f"Say what it would return instead: --from {span.id} --reply TEXT."
        )
    if not live_reads:
        raise BacktrailError(f"{span.name} has to run for this change. Add --live-reads.")


def _change_arguments(calls: list[RecordedCall], start: Start, span: Span, given: Sequence[str]) -> None:
    """Set the new arguments. If a model asked for the call, its recorded turn asks for the new ones too."""
    call = calls[start.place]
    was = as_dict(decode(call.input or b"{}"))
    for each in given:
        name, equals, text = each.partition("=")
        if not (name and equals):
            raise BacktrailError("--set takes NAME=VALUE, such as --set start=2026-09-20.")
        start.arguments[name] = read_value(text, was.get(name))
    for place in reversed(range(start.place)):
        turn = calls[place]
        if turn.kind != "model" or turn.nested or not turn.output:
            continue
        reply = decode(turn.output)
        if asks := list(_asks(reply, span, was)):
            _check_names(span.name, start.arguments, was, decode(turn.request or b"{}"))
            now = was | start.arguments
            for ask, field in asks:
                ask[field] = encode(now).decode() if type(ask[field]) is str else now
            calls[place] = structs.replace(turn, output=encode(reply))
            calls[start.place] = structs.replace(call, input=encode(now))
            return


def _asks(reply: Any, span: Span, arguments: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each object of a model's reply that asks for this call, and the field with its arguments."""
    for part in _objects_in(reply):
        if span.name in (part.get("name"), part.get("tool_name")):
            for field in _ARGUMENT_FIELDS:
                if field in part and alike(arguments, _parsed(part[field])):
                    yield part, field


def _parsed(arguments: Any) -> Any:
    return read_value(arguments or "{}", None) if type(arguments) is str else arguments


def _check_names(tool: str, changed: dict[str, Any], was: dict[str, Any], request: Any) -> None:
    """Refuse a name that the tool's definition lacks, since frameworks silently drop it."""
    for part in _objects_in(request):
        if part.get("name") == tool and (schema := part.get("parameters") or part.get("input_schema")):
            known = was | as_dict(as_dict(schema).get("properties"))
            if unknown := [name for name in changed if name not in known]:
                raise BacktrailError(
                    f"{tool} has no argument {unknown[0]}. Its arguments are: {', '.join(known) or 'none'}."
                )


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if type(value) is dict:
        yield value
    for part in value.values() if type(value) is dict else value if type(value) is list else ():
        yield from _objects_in(part)
