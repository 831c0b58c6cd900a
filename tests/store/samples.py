"""Masked runs, made by hand."""

from datetime import UTC, datetime

from backtrail.store.interface import Batch, RunPart
from backtrail.trace.records import RunInfo, Span, Value

NOON = datetime(2026, 9, 21, 12, tzinfo=UTC)


def run_id(number):
    return f"{number:08x}" + "a" * 24


def span(number, place, kind, name, parent=0, **fields):
    parent = None if parent is None else f"{parent + 1:016x}"
    return Span(
        run=run_id(number), id=f"{place + 1:016x}", parent=parent, kind=kind, name=name, order=place, **fields
    )


def run_spans(number, agent="support", at=NOON, text="hello", brake=None, status="ok", **info):
    said = Value(text, len(text), "f" * 20)
    root = {"status": status, "brake": brake, "info": RunInfo(agent=agent, **info), "duration_s": 2.0}
    return [
        span(number, 0, "run", agent, None, started_at=at, input=said, **root),
        span(number, 1, "model", "ask", started_at=at, model="m", tokens_in=100, tokens_out=10, cost=0.01),
        span(number, 2, "tool", "order_status", started_at=at, duration_s=0.5),
    ]


def batch_of(*runs, mentions=()):
    return Batch([RunPart(spans[0].run, list(spans), mentions=list(mentions)) for spans in runs])
