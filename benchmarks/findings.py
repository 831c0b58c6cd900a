"""Simulates weeks of traffic: how often a harmless change is blamed, and a harmful one caught."""

import argparse
from datetime import UTC, datetime, timedelta
from random import Random
from types import SimpleNamespace

from backtrail.metrics.findings import AgentMetrics, rising, version_findings
from backtrail.metrics.totals import summed
from backtrail.store.interface import Rollup
from backtrail.store.periods import floor
from backtrail.store.query import RunScope
from backtrail.trace.counters import count_run
from backtrail.trace.records import Rejection, Span, Summary
from backtrail.trace.run_metrics import RunMetrics

MONDAY = datetime(2026, 9, 21, tzinfo=UTC)


def one_run(random, at, forced_share, code, model):
    refused = random.random() < 0.1
    call = Span(run="", id="", kind="tool", name="order_status", retries=int(random.random() < 0.05))
    if refused:
        call.status, call.rejection = "rejected", Rejection(random.choice(("not_found", "denied")), "")
    summary = Summary(
        id="",
        name="",
        agent="support",
        version=code,
        models=[model],
        started_at=at,
        stop="turns" if random.random() < forced_share else "answered",
        rejections=int(refused),
        cost=random.lognormvariate(-5, 0.7),
    )
    return RunMetrics(summary, count_run(summary, [call]) | {"wrong": int(random.random() < 0.03)})


def week(random, runs, forced_before, forced_after, releases):
    """The model changes in mid-week, and the code `releases` times, harmlessly."""
    made = []
    for number in range(runs):
        part = number / runs
        at = MONDAY + timedelta(days=7 * part)
        share, model = (forced_before, "old") if part < 0.5 else (forced_after, "new")
        run = one_run(random, at, share, f"c{int(part * (releases + 1))}", model)
        made.append((at, run))

    def rollups(scope, grain, keys=None):
        periods = {}
        for at, run in made:
            if (scope.since or at) <= at < (scope.until or at + timedelta(1)):
                periods.setdefault((floor(at, grain), run.cohort), []).append(run.counters)
        return [Rollup(*where, summed(some)) for where, some in periods.items()]

    store = SimpleNamespace(rollups=rollups, runs=lambda query: [])  # `runs` only gives examples
    traffic = AgentMetrics(store, RunScope(), "day", rollups(RunScope(), "day"))
    return version_findings(traffic)[0] + list(rising(traffic))


def false_share(random, weeks, runs, releases):
    return sum(bool(week(random, runs, 0.05, 0.05, releases)) for _ in range(weeks)) / weeks


def caught_shares(random, weeks, releases):
    """Of the weeks with 300 runs a side: those with a finding on a version, and on the model."""
    found = [
        [change.subject for one in week(random, 600, 0.05, 0.15, releases) for change in one.changes]
        for _ in range(weeks)
    ]
    return sum(map(bool, found)) / weeks, sum("model" in subjects for subjects in found) / weeks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weeks", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    random = Random(options.seed)
    print("code releases a week    false, 100 runs  false, 600 runs  5% to 15% caught  model named")
    for releases in (0, 2, 6):
        few, many = (false_share(random, options.weeks, runs, releases) for runs in (100, 600))
        caught, named = caught_shares(random, options.weeks, releases)
        print(f"{releases:<22}{few:17.1%}{many:17.1%}{caught:18.1%}{named:13.1%}")


if __name__ == "__main__":
    main()
