"""Runs the drills and prints a table of their results. Exits with 1 if any of them fails.

python -m drills [--scale 1] [NAME ...]

At full length this takes about 25 minutes on two cores. `--scale 0.1` makes a tenth of the kills, and
shortens the other drills to match. A NAME selects the drills whose names start with it.
"""

import argparse
import math
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from drills import fleet, full_disk, kills, memory, overload, server_kills, soak

SIDE_BY_SIDE = 4
ALONE = ("overload", "soak")  # other work would take their load away


def all_drills(scale):
    """Return the drills by name, the longest first."""
    count = math.ceil(200 * scale)
    with_a_worker = {
        "agent_kills": partial(kills.agent_drill, kills=count),
        "fleet": partial(fleet.drill, agents=8, runs=max(3, round(300 * scale)), kills=3),
        "full_disk": full_disk.drill,
    }
    return {
        # In two halves, or it would go on alone long after the others.
        **{
            f"migration_kills ({half})": partial(kills.migration_drill, kills=math.ceil(count / 2))
            for half in "ab"
        },
        "memory": partial(memory.drill, size=min(scale, 1)),
        "prune_kills": partial(kills.prune_drill, kills=count),
        "server_kills": partial(server_kills.drill, kills=count),
        **{
            f"{name} ({worker})": partial(drill, worker=worker)
            for name, drill in with_a_worker.items()
            for worker in ("process", "thread")
        },
        "overload": partial(overload.drill, connections=64, runs_a_request=150, seconds=30 * scale),
        "soak": partial(soak.drill, minutes=10 * scale),
    }


def run(name, drill):
    """Return whether the drill passed, and its row of the table."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            passed, result = True, drill(Path(folder))
        except Exception as error:
            traceback.print_exc()
            passed, result = False, repr(error)[:200]
    verdict = "passed" if passed else "FAILED"
    print(f"{name}: {verdict}", file=sys.stderr, flush=True)
    return passed, f"| {name} | {verdict} | {time.monotonic() - started:.0f} | {result} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=[""])
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    known = all_drills(options.scale)
    if unknown := [given for given in options.names if not any(name.startswith(given) for name in known)]:
        parser.error(f"there is no drill {unknown[0]!r}. Choose from: {', '.join(known)}")
    chosen = {name: drill for name, drill in known.items() if name.startswith(tuple(options.names))}
    with ProcessPoolExecutor(SIDE_BY_SIDE) as pool:
        running = [pool.submit(run, name, drill) for name, drill in chosen.items() if name not in ALONE]
    results = [each.result() for each in running]
    results += [run(name, drill) for name, drill in chosen.items() if name in ALONE]
    print("| drill | | seconds | result |", "|---|---|--:|---|", *(row for _, row in results), sep="\n")
    return 0 if all(passed for passed, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
