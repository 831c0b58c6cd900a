"""How long signals, suspects and a comparison take on a full store."""

import argparse
import statistics
import tempfile
import time

from backtrail.api.analysis import compare, signals
from backtrail.api.runs import show
from backtrail.settings import load_settings
from backtrail.store.query import RunQuery
from backtrail.workspace import Workspace
from benchmarks.filling import fill


def measure(workspace, repeats):
    (newest,) = workspace.store.runs(RunQuery(failed=True, with_detail=True, limit=1))
    run = newest.summary
    jobs = {
        "signals, all time": lambda: signals(workspace),
        "signals, one agent": lambda: signals(workspace, agent=run.agent),
        **{
            f"signals, {since}": lambda since=since: signals(workspace, since=since)
            for since in ("24h", "7d", "30d", "44d", "200d")
        },
        "show, with suspects": lambda: show(workspace, run.id),
        "compare, one run": lambda: compare(workspace, run.id),
    }
    print(f"{workspace.store.usage().runs:,} runs".ljust(24) + "median ms  slowest ms")
    for name, job in jobs.items():
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            job()
            times.append((time.perf_counter() - start) * 1000)
        print(f"{name:24}{statistics.median(times):9.0f}{max(times):12.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--dir", help="a data folder to keep; it is filled if it has no runs")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Workspace(load_settings({"dir": options.dir or scratch})) as workspace,
    ):
        if not workspace.store.usage().runs:
            fill(workspace.settings.dir, options.runs)
        measure(workspace, options.repeats)


if __name__ == "__main__":
    main()
