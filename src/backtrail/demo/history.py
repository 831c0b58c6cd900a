"""Records the demo's two weeks through the real SDK, on a clock that is moved.

It runs as a process of its own in the project's folder, since it takes over the clock and the settings.
"""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from random import Random
from typing import Any

import time_machine
from msgspec import structs

import backtrail
from backtrail.api.runs import runs
from backtrail.demo.cases import add_cases
from backtrail.sdk import runtime, span
from backtrail.sdk.feedback import new_report
from backtrail.store.interface import StoredRun
from backtrail.trace.times import now
from backtrail.workspace import Workspace

DAYS = 14
QUESTIONS_A_DAY = 45
WORSE_MODEL_FROM_DAY = 9

# The reconciliation's source as it was before last night.
_BEFORE = {'VERSION = "1.5.0"': 'VERSION = "1.4.2"', "start=day - timedelta(days=1)": "start=day"}
_CLOSED_REPORTS = (
    ("The parcel came yesterday, and it says being packed.", "missing_data", "tool_fix"),
    ("I wanted the tracking number.", "user_expectation", "prompt"),
    ("That is my old order, not the new one.", "model", "eval_case"),
    ("It does not say when it will arrive.", "user_expectation", "none"),
)


def main() -> None:
    sys.path.insert(0, "")
    last_night = (now() - timedelta(hours=2, minutes=5)).replace(hour=2, minute=0, second=0, microsecond=0)
    runtime.get().paused = True  # so that a worker thread too stores the runs today: age counts from then
    with time_machine.travel(last_night, tick=False) as clock:
        span.clock = time.time
        vars(import_module("agents.world"))["pass_time"] = clock.shift
        for at, work in _schedule(last_night):
            clock.move_to(at)
            work()
    runtime.get().paused = False
    if not backtrail.flush():
        sys.exit("The demo's runs could not be stored.")
    with Workspace() as workspace:
        _add_reports(workspace)
        add_cases(workspace)


def _schedule(last_night: datetime) -> Iterator[tuple[datetime, Callable[[], object]]]:
    chance = Random(7)
    reconcile_before, support = _earlier_reconcile(), import_module("agents.support").support
    for day in range(DAYS - 1):
        night = last_night - timedelta(days=DAYS - 1 - day)
        yield night, reconcile_before
        vars(import_module("agents.scripted"))["support_release"] = (
            "v2" if day >= WORSE_MODEL_FROM_DAY else "v1"
        )
        for hours in sorted(chance.uniform(5, 19) for _ in range(QUESTIONS_A_DAY)):
            yield night + timedelta(hours=hours), partial(support, _question(chance))
    yield last_night, import_module("agents.reconcile").reconcile


def _earlier_reconcile() -> Callable[[], object]:
    source = Path("agents/reconcile.py").read_text(encoding="utf-8")
    for current, earlier in _BEFORE.items():
        source = source.replace(current, earlier)
    file = Path("agents/earlier/reconcile.py")
    file.parent.mkdir()
    file.write_text(source, encoding="utf-8")
    module: dict[str, Any] = {"__name__": "agents.reconcile", "__package__": "agents"}
    exec(compile(source, file, "exec"), module)
    shutil.rmtree(file.parent)
    reconcile: Callable[[], object] = module["reconcile"]
    return reconcile


def _question(chance: Random) -> str:
    order, customer = f"ZAM-{chance.randrange(1000, 9700)}", f"KL-{chance.randrange(1, 9999):04}"
    address = (
        f"{chance.choice(['anna', 'piotr', 'emre', 'sam', 'ola'])}.{chance.randrange(10, 99)}@example.com"
    )
    return chance.choice(
        [
            f"Where is my order {order}?",
            f"Has {order} been sent yet?",
            f"I am customer {customer}. What is happening with {order}?",
            f"I am customer {customer} and lost my order's number. Is it on its way?",
            f"Please send the invoice for {order} to {address}.",
        ]
    )


def _add_reports(workspace: Workspace) -> None:
    """Add one report that waits in the inbox, and a few older ones that are closed."""

    def report(run: StoredRun, comment: str, **triage: Any) -> None:
        at = min(run.at + timedelta(minutes=3), now())
        if triage:
            triage |= {
                "opened_at": at + timedelta(hours=1),
                "triaged_at": at + timedelta(hours=1, seconds=40),
            }
        workspace.pipeline.write_feedback(
            structs.replace(new_report(run.summary.id, "wrong", comment), at=at, **triage)
        )

    answered = [
        run for run in runs(workspace, agent="support", stop="answered", limit=0) if not run.summary.writes
    ]
    spread = answered[QUESTIONS_A_DAY :: len(answered) // len(_CLOSED_REPORTS)]
    for run, (comment, cause, action) in zip(spread, _CLOSED_REPORTS, strict=False):
        report(run, comment, cause=cause, action=action)
    report(runs(workspace, agent="reconcile", limit=1)[0], "The bank confirms that no deposit is missing.")


if __name__ == "__main__":
    main()
