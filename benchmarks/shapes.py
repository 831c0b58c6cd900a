"""The SDK and the commands on runs unlike the standard one, at the usual size and at ten times it.

Usage: python -m benchmarks.shapes
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from faker import Faker

import backtrail
from backtrail.trace.times import now
from benchmarks.sdk_worker import with_backtrail, worker_figures
from benchmarks.standard import MODEL, prose, standard_run

people = Faker(["en_US", "pl_PL", "tr_TR"])


@backtrail.model
def ask(messages, model=MODEL):
    backtrail.usage(input=500, output=40)
    return "The order was shipped on 2026-09-20 and costs $41.50."


@backtrail.tool(effect="read")
def look_up(order):
    return REPLIES.pop()


REPLIES = []


def standard(scale):
    contents, record = [standard_run() for _ in range(500 * scale)], with_backtrail(None)[0]
    return lambda: [record(steps) for steps in contents]


def large_contexts(scale):
    """20 calls of 100 KB each."""
    texts = [prose(100_000 * scale) for _ in range(20)]
    return backtrail.run("large")(
        lambda: [ask([{"role": "user", "content": text}]) for text in texts] and None
    )


def long_chat(scale):
    """300 turns that each send the whole history."""
    questions = [prose(300) for _ in range(300 * scale)]

    def chat():
        history = []
        for question in questions:
            history.append({"role": "user", "content": question})
            history.append({"role": "assistant", "content": ask(history)})

    return backtrail.run("chat")(chat)


def personal_data(scale):
    """100 replies of 20 customers each, all of whom the run must remember."""

    def customer():
        note = f"{people.name()} called from {people.phone_number()} about {random.randrange(10**6)} PLN."
        return {"name": people.name(), "email": people.email(), "iban": people.iban(), "note": note}

    return _calls("people", [[customer() for _ in range(20)] for _ in range(100 * scale)])


def many_spans(scale):
    """3,300 calls in one run."""
    return _calls("batch", [{"status": "shipped", "place": place} for place in range(3300 * scale)])


def _calls(agent, replies):
    REPLIES[:] = replies
    return backtrail.run(agent)(lambda: [look_up(f"ZAM-{n:04}") for n in range(len(replies))] and None)


def command_seconds(folder, *arguments):
    started = time.perf_counter()
    command, environment = (
        [sys.executable, "-m", "backtrail", *arguments],
        os.environ | {"BACKTRAIL_DIR": folder},
    )
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started


def measure(shape, scale):
    with tempfile.TemporaryDirectory() as folder:
        backtrail.configure(dir=folder)
        ask([])
        backtrail.flush()
        work = shape(scale)
        worker, process = worker_figures("backtrail"), time.process_time()
        work()
        assert backtrail.flush(600)
        figures = [time.process_time() - process, worker_figures("backtrail", worker)["worker_s"]]
        backtrail.configure(dir=None)  # which closes the store
        megabytes = sum(file.stat().st_size for file in Path(folder).glob("*.db*")) / 1e6
        commands = (
            *(["show", "last"], ["runs", "--search", "shipped"], ["signals"], ["export"]),
            ["prune", "--now", (now() + timedelta(days=15)).isoformat()],
        )
        figures += [command_seconds(folder, *arguments) for arguments in commands]
    print(
        f"| {shape.__name__} ×{scale} | {megabytes:.1f} | "
        + " | ".join(f"{each:.2f}" for each in figures)
        + " |"
    )


def main():
    random.seed(1)
    Faker.seed(1)
    print("| seconds | MB | agent's CPU | worker's CPU | show | first search | signals | export | prune |")
    print("|---" * 9 + "|")
    for shape in (standard, large_contexts, long_chat, personal_data, many_spans):
        for scale in (1, 10):
            measure(shape, scale)


if __name__ == "__main__":
    main()
