"""How long each page takes on a full store, and a very long run in Chromium: python -m benchmarks.pages"""

import argparse
import shutil
import statistics
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from playwright.sync_api import sync_playwright

from backtrail.api.runs import find_run, runs
from backtrail.store.interface import Batch
from backtrail.trace.records import Feedback, Value
from backtrail.trace.times import now
from benchmarks.filling import fill
from tests.server.pages.conftest import QUIET
from tests.serving import Server
from tests.store.samples import batch_of, run_id, run_spans, span

LONG_RUN = run_id(1)


def add_reports(workspace, count):
    """Nine in ten are triaged."""
    reports = []
    for place, run in enumerate(runs(workspace, limit=count)):
        triage = {"triaged_at": run.at, "cause": "model", "action": "prompt"} if place % 10 else {}
        reports.append(Feedback(id=f"{place}", run=run.summary.id, verdict="wrong", at=run.at, **triage))
    workspace.store.write(Batch(feedback=reports))


def add_long_run(workspace, length):
    start = now() - timedelta(days=1)
    spans = run_spans(1, agent="long", at=start, brake="turns")
    for place in range(len(spans), length):
        kind, name = ("model", "ask") if place % 2 else ("tool", "read_page")
        value = Value(f'{{"page":{place}}}', 20, f"{place:020x}")
        times = {"started_at": start + timedelta(seconds=place), "duration_s": 0.5}
        spans.append(span(1, place, kind, name, input=value, output=value, **times))
    workspace.store.write(batch_of(spans))


def timed(action, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - start))
    return f"{statistics.median(times):9.0f} {max(times):9.0f}"


def time_pages(server, failed, repeats):
    client = server.client("admin")
    client.follow_redirects = True
    client.get("/")  # compiles the shared templates
    for path in (
        *("/", "/?agent=billing&failed=1", "/?search=nowhere-4711", "/?search=order", "/?counted=refused"),
        *(f"/runs/{failed}", f"/compare?run={failed}", "/signals", "/signals?since=7d"),
        "/problems",
        *("/feedback", "/evals", "/audit"),
    ):
        print(f"{path:<34}", timed(lambda path=path: client.get(path).raise_for_status(), repeats))


def time_long_run(server, repeats):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.goto(server.sign_in)

        def choose_next():
            page.keyboard.press("k")  # the suspect of a braked run is its last call
            chosen = page.evaluate("location.hash").removeprefix("#s-")
            page.wait_for_selector(f"#pane[data-id='{chosen}']")

        print(
            f"{'the long run, loaded in Chromium':<34}",
            timed(lambda: page.goto(f"{server.url}/runs/{LONG_RUN}"), repeats),
        )
        print(f"{'  choosing another span':<34}", timed(choose_next, repeats))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--spans", type=int, default=33_000, help="of the long run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--dir", type=Path, help="a store that benchmarks.filling made; this adds to it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not options.dir:
            fill(scratch, options.runs)
        server = Server(options.dir or scratch)
        with server.workspace() as workspace:
            stored = workspace.store.usage().runs
            if not workspace.store.run(LONG_RUN):
                add_reports(workspace, max(stored // 100, 1))
                add_long_run(workspace, options.spans)
            failed = find_run(workspace, "last-failed").summary.id[:12]
        print(f"{f'{stored:,} runs':<34} median ms    max ms")
        with server:
            time_pages(server, failed, options.repeats)
            time_long_run(server, options.repeats)


if __name__ == "__main__":
    main()
