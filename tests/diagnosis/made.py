"""Masked runs, made by hand, and put straight into a store."""

import json
from datetime import timedelta
from hashlib import blake2b
from itertools import count

from backtrail.store.interface import Batch
from backtrail.trace.records import Feedback, RunInfo, Span, Value
from tests.store.samples import NOON, batch_of

_numbers = count(1)


def value(content):
    text = json.dumps(content, separators=(",", ":"), sort_keys=True)
    digest = blake2b(text.encode(), digest_size=10).hexdigest()
    preview = content if isinstance(content, str) else text
    return Value(preview[:500], len(text), digest, len(content) if isinstance(content, list) else None)


def tool(name, reply="ok", fields=None, **arguments):
    return {"kind": "tool", "name": name, "input": value(arguments), "output": value(reply), **(fields or {})}


def model(answer="Done.", **fields):
    return {"kind": "model", "name": "ask", "output": value(answer), **fields}


def step(name, *children, **fields):
    return {"kind": "step", "name": name, "children": children, **fields}


def run(*children, at=NOON, agent="support", root=None, **info):
    run_id, spans = f"{next(_numbers):08x}" + "b" * 24, []

    def add(parent, children=(), **fields):
        span = Span(
            run=run_id, id=f"{len(spans) + 1:016x}", parent=parent, order=len(spans), started_at=at, **fields
        )
        spans.append(span)
        for child in children:
            add(span.id, **child)

    add(None, children, kind="run", name=agent, info=RunInfo(agent=agent, **info), **(root or {}))
    return spans


def stored(store, *runs):
    store.write(batch_of(*runs))
    return [spans[0].run for spans in runs]


def report(store, run_id, **triage):
    store.write(Batch(feedback=[Feedback(id=run_id, run=run_id, verdict="wrong", at=NOON, **triage)]))


def later(**delta):
    return NOON + timedelta(**delta)
