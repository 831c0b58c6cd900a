"""Adds the demo's eval cases, and runs them on both versions of the support model."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from backtrail.api.runs import runs
from backtrail.evals import adding, results
from backtrail.evals.files import read_suite
from backtrail.evals.running import Plan, run_cases
from backtrail.replay.recording import Experiment
from backtrail.workspace import Workspace

_FOLDER = Path("support-cases")
_MODELS = ("support-v1", "support-v2")


def add_cases(workspace: Workspace) -> None:
    settings, latest = workspace.settings, partial(runs, workspace, agent="support", limit=1)
    chosen = {
        "says-if-it-was-sent": (latest(failed=False, search="sent yet"), ()),
        "finds-a-lost-order": (latest(failed=False, search="lost"), ("Your order",)),
        "does-not-loop": (latest(stop="loop", search="Where"), ("Your order",)),
    }
    for name, ([run], expect) in chosen.items():
        case = adding.prepare(workspace, run.summary.id, _FOLDER, expect=expect)
        adding.write(_FOLDER / f"{name}.yaml", case.text)
    cases = read_suite(_FOLDER).cases
    plans = [Plan(experiment=Experiment(model=model)) for model in _MODELS]
    with ThreadPoolExecutor() as pool:
        for plan, judged in zip(
            plans, pool.map(lambda plan: run_cases(cases, plan, settings), plans), strict=True
        ):
            results.keep(results.conclude(_FOLDER, judged, plan.experiment, settings), settings)
