"""How long queries, sorts and groupings take on a full store: python -m benchmarks.queries [--dir FOLDER]

The targets are 200 ms over a week and 1 s over all time, with a million runs.
"""

import argparse
import statistics
import tempfile
import time

from backtrail.api.runs import run_groups, runs
from backtrail.settings import load_settings
from backtrail.workspace import Workspace
from benchmarks.filling import fill

QUERIES = (
    {"where": "tool:tool_3 cost>0.005 tag.plan:gold -stop:answered"},
    {"where": "tool:nothing"},
    {"where": "user:user-77"},
    {"where": "session:session-none"},
    {"where": "score.quality<0.01 model:gpt-4*"},
    {"where": "order"},
    {"where": "order -stop:answered duration>2"},
    {"where": "nowhere-4711"},
    {"sort": "-cost"},
    {"sort": "steps"},
    {"sort": "-duration", "where": "order"},
    {"sort": "agent"},
    {"sort": "session"},
    *({"group_by": field} for field in ("agent", "model", "tool", "tag.plan", "user", "session", "cost")),
    {"group_by": "user", "sort": "-cost", "where": "tag.plan:gold"},
)


def timed(workspace, query, repeats):
    """Return the median, slowest and CPU milliseconds. ClickHouse caches a repeated filter."""
    wall, cpu = [], []
    for _ in range(repeats):
        started = time.perf_counter(), time.process_time()
        (run_groups if "group_by" in query else runs)(workspace, **query)
        wall.append(time.perf_counter() - started[0])
        cpu.append(time.process_time() - started[1])
    return f"{1000 * statistics.median(wall):9.0f}{1000 * max(wall):6.0f}{1000 * statistics.median(cpu):6.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--dir", help="a data folder to keep; it is filled if it has no runs")
    parser.add_argument("--store", help="a ClickHouse store that `backtrail migrate` filled from --dir")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Workspace(load_settings({"dir": options.dir or scratch, "store": options.store})) as workspace,
    ):
        if not (options.store or workspace.store.usage().runs):
            fill(workspace.settings.dir, options.runs)
        print(f"The first query, which builds what is missing: {timed(workspace, QUERIES[5], 1)}")
        print(f"{f'{workspace.store.usage().runs:,} runs':<66}  week ms   max   CPU   all ms   max   CPU")
        for query in QUERIES:
            name = " ".join(f"{name}={value}" for name, value in query.items())
            week = timed(workspace, query | {"since": "7d"}, options.repeats)
            print(f"{name:<66}{week}{timed(workspace, query, options.repeats)}", flush=True)


if __name__ == "__main__":
    main()
