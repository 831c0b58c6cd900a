"""Carries what a live call recorded in its own process back to the agent's process."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from msgspec import Struct, structs

from backtrail.replay.recording import Outcome
from backtrail.sdk.span import ActiveSpan

Fields = dict[str, Any]
_SHARED_BY_THE_RUN = ("info", "sensitive")


class SpanChanges(Struct):
    span: Fields
    active: Fields
    info: Fields


class OpenSpans:
    """The call's span and those around it, on which it may set usage, scores, notes or tags."""

    def __init__(self, active: ActiveSpan) -> None:
        self._active = active
        self._before = [deepcopy(_fields(each)) for each in self._chain()]
        self._sensitive = len(active.run.sensitive)

    def changes(self) -> tuple[list[SpanChanges], list[str]]:
        now = map(_fields, self._chain())
        changed = [SpanChanges(*map(_changed, *pair)) for pair in zip(self._before, now, strict=True)]
        return changed, self._active.run.sensitive[self._sensitive :]

    def apply(self, changes: list[SpanChanges], sensitive: list[str], inner: Outcome) -> None:
        for active, each in zip(self._chain(), changes, strict=True):
            for target, fields in (
                (active.span, each.span),
                (active, each.active),
                (active.run.info, each.info),
            ):
                for name, value in fields.items():
                    setattr(target, name, value)
        self._active.run.sensitive += sensitive
        turns = [span for span in inner.spans if span.kind == "model"]
        outer = {span.parent for span in turns if span.tokens_in is not None}
        for meter in self._active.meters:
            for turn in turns:
                if turn.id not in outer:
                    meter.charge(turn)

    def _chain(self) -> Iterator[ActiveSpan]:
        active: ActiveSpan | None = self._active
        while active:
            yield active
            active = active.parent


def _fields(active: ActiveSpan) -> tuple[Fields, Fields, Fields]:
    span = {
        name: value for name, value in structs.asdict(active.span).items() if name not in _SHARED_BY_THE_RUN
    }
    own = {"notes": active.notes, "prompt": active.prompt, "charged": active.charged}
    return span, own, structs.asdict(active.run.info)


def _changed(before: Fields, now: Fields) -> Fields:
    return {name: value for name, value in now.items() if value != before[name]}
