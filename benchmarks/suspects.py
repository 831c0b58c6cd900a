"""Scores suspects on the airline transcripts, beside chance and the plain guess, "the first write call".

Runs are imported with nothing but their messages, and marked wrong. The rules were tuned on the tasks with
even numbers, and those with odd numbers were looked at only afterwards.
"""

import argparse
import gzip
import io
import json
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from random import Random
from typing import NamedTuple

from backtrail.api.runs import show
from backtrail.diagnosis.rules import RULES
from backtrail.diagnosis.rules.context import RuleContext
from backtrail.diagnosis.run_tree import good_runs
from backtrail.diagnosis.suspects import rank
from backtrail.errors import BacktrailError
from backtrail.evals.judge import Judge
from backtrail.explain.explaining import explain
from backtrail.ingest.files.importer import Importer
from backtrail.settings import load_settings
from backtrail.store.query import RunQuery
from backtrail.trace.records import Feedback
from backtrail.trace.times import now
from backtrail.trace.tree import build_tree
from backtrail.workspace import Workspace
from benchmarks.faults import FAULTS

AIRLINE = Path(__file__).parents[2] / "shared/data/chats/tau-airline/gpt-4o-airline.json.gz"
WRITES = ("book_", "cancel_", "update_", "send_")
REAL = "real failures"


class Trial(NamedTuple):
    kind: str
    odd_task: bool
    messages: list
    turn: int  # the right answer


class Result(NamedTuple):
    trial: Trial
    run: str
    suspects: list

    def within(self, places):
        return self.trial.turn in [suspect.turn for suspect in self.suspects[:places]]


def turns_of(messages):
    return [message for message in messages if message["role"] == "assistant"]


def writes_of(messages):
    return [
        (turn, call["function"]["name"], json.loads(call["function"]["arguments"]))
        for turn, message in enumerate(turns_of(messages), 1)
        for call in message.get("tool_calls") or ()
        if call["function"]["name"].startswith(WRITES)
    ]


def real_failures(runs):
    """The answer is the first write that the task did not call for."""
    for run in runs:
        wanted = [(action["name"], action["kwargs"]) for action in run["info"]["task"]["actions"]]
        departing = [turn for turn, *call in writes_of(run["traj"]) if tuple(call) not in wanted]
        if run["reward"] < 1 and departing:
            yield Trial(REAL, run["task_id"] % 2 == 1, run["traj"], departing[0])


def seeded_faults(runs, seed):
    random = Random(seed)
    for run in runs:
        for kind, plant in FAULTS.items():
            if run["reward"] == 1 and (planted := plant(run["traj"], random)):
                yield Trial(kind, run["task_id"] % 2 == 1, *planted)


def imported(workspace, transcripts):
    importer = Importer(workspace, "airline")
    lines = "\n".join(json.dumps({"messages": messages}) for messages in transcripts)
    importer.read(io.BufferedReader(io.BytesIO(lines.encode())), "airline.jsonl", "airline")
    return importer.result.runs


def suspects_of(workspace, run, judge):
    if not judge:
        return show(workspace, run).suspects
    try:
        return explain(workspace, run, judge).suspects
    except BacktrailError as error:  # counts as a miss
        print(error, file=sys.stderr)
        return []


def score(workspace, runs, trials, judge=None):
    """The trials' results, and how many solved runs have a suspect though nobody reported them."""
    solved = [run["traj"] for run in runs if run["reward"] == 1]
    ids = imported(workspace, solved + [trial.messages for trial in trials])
    good, bad = ids[: len(solved)], ids[len(solved) :]
    for run in bad:
        workspace.pipeline.write_feedback(Feedback(id=run, run=run, verdict="wrong", at=now()))
    results = [
        Result(trial, run, suspects_of(workspace, run, judge)) for trial, run in zip(trials, bad, strict=True)
    ]
    return results, sum(bool(show(workspace, run).suspects) for run in good)


def print_without_each_rule(workspace, results):
    """Rank the runs that `score` stored again, once for each rule that is left out."""
    store, trees, rows = workspace.store, {}, defaultdict(Counter)
    trials = {result.run: result.trial for result in results}
    for run in store.runs(RunQuery(limit=0)):
        case = RuleContext(run.summary, build_tree(store.spans(run.summary.id)), good_runs(store, run, trees))
        trial = trials.get(run.summary.id)
        for left_out in (None, *RULES):
            row = rows[left_out.__name__ if left_out else "nothing"]
            turns = [each.turn for each in rank(case, [rule for rule in RULES if rule is not left_out])]
            row["fires"] += bool(left_out and any(left_out(case)))
            row["solved"] += bool(turns and not trial)
            for places in (1, 3) if trial else ():
                row[f"{'real' if trial.kind == REAL else 'seeded'} {places}"] += trial.turn in turns[:places]
    columns = ("fires", "real 1", "real 3", "seeded 1", "seeded 3", "solved")
    print(f"\n{'left out':26}" + "".join(f"{column:>10}" for column in columns))
    for name, row in rows.items():
        print(f"{name:26}" + "".join(f"{row[column]:10}" for column in columns))


def plain_guess_is_right(trial):
    return any(turn == trial.turn for turn, *_ in writes_of(trial.messages)[:1])


def print_table(results):
    groups = defaultdict(list)
    for result in sorted(results, key=lambda result: [REAL, *FAULTS].index(result.trial.kind)):
        groups[result.trial.kind].append(result)
    groups["all seeded"] = [result for result in results if result.trial.kind != REAL]
    for name in (REAL, "all seeded"):
        groups[f"{name}, odd tasks"] = [result for result in groups[name] if result.trial.odd_task]
    print(f"{'':26}{'runs':>5}{'first':>12}{'top three':>12}{'plain guess':>12}{'chance':>12}")
    for name, group in filter(lambda pair: pair[1], groups.items()):
        trials = [result.trial for result in group]
        hits = (
            sum(result.within(1) for result in group),
            sum(result.within(3) for result in group),
            sum(map(plain_guess_is_right, trials)),
            sum(1 / len(turns_of(trial.messages)) for trial in trials),
        )
        print(f"{name:26}{len(group):5}" + "".join(f"{hit:6.0f} {hit / len(group):5.0%}" for hit in hits))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=AIRLINE)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--judge", metavar="MODEL", help="score `explain` with this model, in place of the rules"
    )
    parser.add_argument("--base-url", help="the judge's address; OPENAI_BASE_URL by default")
    parser.add_argument("--most", type=int, help="at most so many runs of each kind")
    parser.add_argument("--leave-out", action="store_true", help="also score the rules without each in turn")
    options = parser.parse_args()
    runs = json.loads(gzip.decompress(options.data.read_bytes()))
    trials = [*real_failures(runs), *seeded_faults(runs, options.seed)]
    kinds = {trial.kind: [each for each in trials if each.kind == trial.kind] for trial in trials}
    trials = [trial for some in kinds.values() for trial in some[: options.most]]
    with tempfile.TemporaryDirectory() as folder, Workspace(load_settings({"dir": folder})) as workspace:
        judge = options.judge and Judge(workspace.settings, options.judge, options.base_url)
        results, flagged = score(workspace, runs, trials, judge)
        print_table(results)
        solved = sum(run["reward"] == 1 for run in runs)
        print(f"Solved runs with a suspect, unreported: {flagged} of {solved}")
        if options.leave_out:
            print_without_each_rule(workspace, results)


if __name__ == "__main__":
    main()
