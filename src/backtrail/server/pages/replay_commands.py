"""Builds the `replay --from` commands that a run's page offers for the chosen span."""

import shlex
from collections.abc import Iterator

from backtrail.render.outline import arguments
from backtrail.trace.records import Span


def replay_commands(span: Span) -> Iterator[tuple[str, str]]:
    """Yield what each command tries, and the command. Only a call that a replay intercepts has any."""
    if span.kind not in ("tool", "model") or not span.is_from_sdk:
        return
    start = ["backtrail", "replay", span.run[:12], "--from", span.id]
    if span.kind == "model":
        yield "Ask the model again from this turn.", shlex.join(start)
        return
    if span.effect == "read" and (names := [name for name, _ in arguments(span) if name]):
        doubted = (source.argument for source in span.sources or () if source.doubt)
        name = next((name for name in doubted if name in names), names[0])
        yield "Try another argument.", shlex.join([*start, "--set", f"{name}=VALUE", "--live-reads"])
    yield "Try another reply.", shlex.join([*start, "--reply", "TEXT"])
