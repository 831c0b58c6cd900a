"""What the audit log adds to a tool call on the agent's thread, beside one bare write and sync."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import backtrail

BODY = "Your order has shipped and should arrive on Tuesday. " * 10


def send_mail(address: str, order: str, body: str) -> dict[str, str]:
    return {"message_id": f"msg-{order}"}


def timed(call, pause_s: float) -> tuple[float, float]:
    """Return wall and CPU time in µs. The pause stands for a model's turn, when the worker catches up."""
    time.sleep(pause_s)
    wall, cpu = time.perf_counter(), time.thread_time()
    call()
    return (time.perf_counter() - wall) * 1e6, (time.thread_time() - cpu) * 1e6


def tool_calls(effect: str, calls: int, pause_s: float) -> list[tuple[float, float]]:
    tool, times = backtrail.tool(send_mail, effect=effect), []
    for n in range(calls):
        with backtrail.run("mailer"):
            times.append(timed(lambda n=n: tool(f"customer{n}@example.com", f"ZAM-{n}", BODY), pause_s))
    assert backtrail.flush(60)
    return times


def bare_syncs(file: Path, calls: int, pause_s: float) -> list[tuple[float, float]]:
    with file.open("wb", buffering=0) as out:
        return [
            timed(lambda: (out.write(bytes(4096)), os.fsync(out.fileno())), pause_s) for _ in range(calls)
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=500)
    parser.add_argument("--pause-ms", type=float, default=5)
    parser.add_argument("--dir", help="A folder on the disk to measure.")
    options = parser.parse_args()
    calls, pause_s = options.calls, options.pause_ms / 1000
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        backtrail.configure(dir=folder)
        tool_calls("write", 20, 0)
        rows = {
            "read tool": tool_calls("read", calls, pause_s),
            "write tool": tool_calls("write", calls, pause_s),
            "bare sync": bare_syncs(Path(folder) / "synced", calls, pause_s),
        }
        backtrail.configure(dir=None)  # which ends the worker before its folder is removed
    print(f"{'µs a call':<12}{'wall p50':>10}{'wall p99':>10}{'CPU p50':>10}")
    medians = {}
    for name, times in rows.items():
        wall, cpu = zip(*times, strict=True)
        medians[name] = statistics.median(wall)
        p99 = statistics.quantiles(wall, n=100)[-1]
        print(f"{name:<12}{medians[name]:>10.0f}{p99:>10.0f}{statistics.median(cpu):>10.0f}")
    added = medians["write tool"] - medians["read tool"] - medians["bare sync"]
    print(f"added besides one sync: {added:.0f} µs (target: under 1000)")


if __name__ == "__main__":
    main()
