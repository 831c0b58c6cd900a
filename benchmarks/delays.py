"""How late an asyncio task wakes beside a recording agent, and how long a one-run script takes.

Usage: python -m benchmarks.delays
"""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from statistics import median, quantiles

import backtrail
from benchmarks.sdk_worker import with_backtrail
from benchmarks.standard import standard_run

ONE_RUN = """
from benchmarks.sdk_worker import with_backtrail
from benchmarks.standard import standard_run
with_backtrail(None)[0](standard_run())
"""


async def loop_delays(record, seconds=5):
    """Return how late a task wakes beside an agent that records 2,000 spans a second, in ms."""
    contents, delays, end = [standard_run() for _ in range(200 * seconds)], [], time.monotonic() + seconds

    async def agent():
        for steps in contents:
            record(steps)
            await asyncio.sleep(0.004)

    working = asyncio.create_task(agent())
    while time.monotonic() < end:
        asked = time.perf_counter()
        await asyncio.sleep(0.001)
        delays.append((time.perf_counter() - asked - 0.001) * 1e3)
    await working
    cuts = quantiles(delays, n=100)
    return f"p50 {cuts[49]:.2f} ms, p99 {cuts[98]:.2f} ms, most {max(delays):.1f} ms"


def script_seconds(folder):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", ONE_RUN], env=os.environ | {"BACKTRAIL_DIR": folder}, check=True)
    return time.perf_counter() - started


def main():
    with tempfile.TemporaryDirectory() as folder:
        first = median(script_seconds(f"{folder}/{number}") for number in range(5))
        later = median(script_seconds(f"{folder}/0") for _ in range(5))
        print(f"A one-run script ends in {later:.2f} s, and in {first:.2f} s on an empty data folder.")
        print("An event loop's delay, not recording:", asyncio.run(loop_delays(lambda steps: None)))
        backtrail.configure(dir=folder)
        record, flush = with_backtrail(None)
        record(standard_run())
        flush()
        print("An event loop's delay, recording:", asyncio.run(loop_delays(record)))
        assert flush()
        backtrail.configure(dir=None)  # which ends the worker


if __name__ == "__main__":
    main()
