"""A store with many runs: the newest whole, the rest as the frozen summaries that ageing leaves.

Usage: python -m benchmarks.filling FOLDER [RUNS]
"""

import os
import random
import sys
from datetime import timedelta

from msgspec import structs

from backtrail.ingest.otlp.requests import read_traces
from backtrail.settings import load_settings
from backtrail.store.query import RunQuery
from backtrail.store.sqlite.runs import METRICS_COLUMNS, editing_runs, metrics_columns
from backtrail.trace.records import Score
from backtrail.trace.run_metrics import RunMetrics, run_metrics
from backtrail.trace.summary import run_name
from backtrail.trace.times import now
from backtrail.workspace import Workspace
from drills.load import standard_request

DAYS = 390
AGENTS = ("support", "reconcile", "triage", "research", "billing")
MODELS = ("gpt-4o", "gpt-4o-mini", "gpt-4.1")
PLANS = ("free", "silver", "gold")
TOOLS, USERS = 20, 100_000
MOST_WHOLE = 20_000


def fill(folder, runs):
    """Five agents over 13 months, each with a new version every month; one run in twenty is braked.

    Each run has a session of its own, which is the worst case for a query.
    """
    whole = min(runs, MOST_WHOLE)
    spacing = timedelta(days=DAYS) / runs
    with Workspace(load_settings({"dir": folder})) as workspace:
        for first in range(0, whole, 50):
            spans = varied_runs(range(first, min(first + 50, whole)), spacing)
            workspace.pipeline.write(spans)
        samples = _metrics(workspace, whole)
        for first in range(whole, runs, 10_000):
            places = range(first, min(first + 10_000, runs))
            _add_frozen(
                workspace, [_moved(random.choice(samples), now() - place * spacing) for place in places]
            )
        while workspace.store.tidy():
            pass


def _add_frozen(workspace, runs):
    """Straight into the table: recording and then ageing a million runs would take half an hour."""
    rows = [(run.summary.id, *metrics_columns(run, 0)) for run in runs]
    with editing_runs(workspace.store.database) as editor:
        editor.connection.executemany(
            f"INSERT INTO runs (id, {METRICS_COLUMNS}, "
            "stored_at, seen_at, received, digested, detail, vault) "
            f"VALUES ({', '.join('?' * len(rows[0]))}, ?2, ?2, 10, 10, 'expired', 0)",
            rows,
        )
        for run, row in zip(runs, rows, strict=True):
            editor.rollups.count(row[1], run, +1)


def varied_runs(places, spacing):
    spans = []
    for place in places:
        at, agent = now() - place * spacing, random.choice(AGENTS)
        model, tags = random.choice(MODELS), {"plan": random.choice(PLANS)}
        about = {"user": f"user-{random.randrange(USERS)}", "session": _session(), "tags": tags}
        for span in read_traces(standard_request(1)[0], json=False).spans:
            span.started_at, span.duration_s = at, random.lognormvariate(0, 0.7)
            if span.kind == "model":
                span.tokens_in = int(random.lognormvariate(7, 0.6))
                span.model = model
            elif span.kind == "tool":
                span.name = f"tool_{random.randrange(TOOLS)}"
            if span.info:
                span.info = structs.replace(span.info, agent=agent, version=f"{at:%Y.%m}", **about)
            if span.parent is None:
                span.scores = {"quality": Score(random.random())}
            if span.parent is None and random.random() < 0.05:
                span.brake = "loop"
            spans.append(span)
    return spans


def _session():
    return f"session-{os.urandom(8).hex()}"


def _metrics(workspace, most):
    runs = workspace.store.runs(RunQuery(limit=min(most, 3000)))
    return [run_metrics(workspace.store.spans(run.summary.id), run.at) for run in runs]


def _moved(sample, at):
    run = os.urandom(16).hex()
    name = run_name(sample.summary.agent, at, run)
    summary = structs.replace(
        sample.summary, id=run, name=name, started_at=at, version=f"{at:%Y.%m}", question=None
    )
    summary.user, summary.session = f"<user:{random.randrange(USERS):010x}>", _session()
    summary.duration_s = random.lognormvariate(0, 0.7)
    started = {key: int(at.timestamp() * 1000) for key in sample.counters if key.endswith("started")}
    return RunMetrics(summary, sample.counters | started)


if __name__ == "__main__":
    fill(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 1_000_000)
