"""CPU time and peak memory of the commands that read whole values, on runs that resend screenshots.

python benchmarks/long_runs.py [TURNS...]
"""

import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

AGENT = """
import backtrail, base64, random

@backtrail.tool(effect="read")
def screenshot(number):
    return base64.b64encode(random.Random(number).randbytes(300_000)).decode()

@backtrail.model
def ask(messages):
    return "next"

@backtrail.model
def ask_about(history, goal):
    return "next"

@backtrail.step
def decide(messages):
    return ask_about(messages, "Find it.")

@backtrail.run("browser")
def agent(turns, in_steps):
    messages = []
    for number in range(turns):
        picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + screenshot(number)}}
        messages.append({"role": "user", "content": [picture]})
        messages.append({"role": "assistant", "content": (decide if in_steps else ask)(messages)})
        backtrail.flush()
"""
COMMANDS = (
    "eval add last --yes",
    "eval run --app browser:agent",
    "reveal last",
    "reveal last --json",
    "replay last --app browser:agent",
)


def measure(folder, *arguments):
    """Return the CPU seconds of a command and its children, and the MB of the largest of them."""
    variables = os.environ | {"BACKTRAIL_DIR": f"{folder}/data"}
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, env=variables, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


for turns, in_steps in product(map(int, sys.argv[1:] or (20, 40)), (False, True)):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "browser.py").write_text(AGENT)
        measure(folder, "-c", f"import browser; browser.agent({turns}, {in_steps})")
        print(f"{turns} screenshots, {turns * 0.4:.0f} MB{', passed through steps' * in_steps}")
        for command in COMMANDS:
            seconds, megabytes = measure(folder, "-m", "backtrail", *command.split())
            print(f"  {command:<34}{seconds:6.1f} s{megabytes:6} MB", flush=True)
