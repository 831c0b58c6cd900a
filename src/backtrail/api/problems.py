"""Lists the problems, each a group of runs that went wrong in the same way, and resolves them."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Literal, get_args

from msgspec import Struct, msgpack, structs

from backtrail.api.paging import page_of
from backtrail.api.registry import operation
from backtrail.diagnosis import unreported
from backtrail.errors import BacktrailError, NotFound, StoreUnavailable
from backtrail.render.problems import problem_title
from backtrail.store.interface import ProblemTotals, Store, StoredRun
from backtrail.store.new_runs import NewRuns
from backtrail.store.periods import floor
from backtrail.store.query import RunScope
from backtrail.trace.records import Symptom, SymptomKind
from backtrail.trace.times import now, parse_time
from backtrail.workspace import Workspace

State = Literal["regressed", "open", "resolved", "ignored"]  # in the order listed
Order = Literal["runs", "users", "last", "first"]

TREND_DAYS = 14
EXAMPLES = 5
NOT_ALL_EXAMINED = (
    "Some runs have not been examined for suspects yet. Ask again, or leave `backtrail serve` running."
)
_NAMESPACE = "problems"
_EXAMINING_SECONDS = 20


class Problem(Struct, kw_only=True):
    id: str
    title: str
    runs: int
    first_at: datetime  # of any run, whatever the time range
    last_at: datetime
    state: State
    kind: SymptomKind
    agent: str
    users: int  # among the runs that name one
    trend: list[int]  # its runs on each of the last `TREND_DAYS` days, today last
    version: str | None  # of the code in its first run
    models: list[str]  # in its first run
    prompts: list[str]
    examples: list[str]  # the ids of its newest runs
    marked_at: datetime | None  # when it was resolved or ignored


class ProblemList(Struct):
    problems: list[Problem]
    states: dict[State, int]  # how many problems are in each, whichever was asked for


class _Mark(Struct):
    state: Literal["resolved", "ignored"]
    at: datetime


@operation()
def problems(
    workspace: Workspace,
    agent: str | None = None,
    env: str | None = None,
    since: str | None = None,
    state: State | Literal["unresolved"] | None = None,
    sort: Order = "runs",
    limit: int = 100,
    skip: int = 0,
) -> list[Problem]:
    """List the problems: regressed, open, resolved and then ignored ones. A `limit` of 0 is all."""
    page = page_of("problems", limit, skip)
    return list_problems(workspace.store, problem_scope(agent, env, since), state, sort, page).problems


@operation()
def problem(workspace: Workspace, id: str) -> Problem:
    """Return one problem, by its id or a unique start of it."""
    store, start = workspace.store, id.strip().lower().removeprefix("problem:")
    found = [each for each in store.problems.totals(RunScope()) if start and each.id.startswith(start)]
    if len(found) > 1:
        some = ", ".join(each.id for each in found[:3])
        raise BacktrailError(f"Several problems start with {start!r}, such as {some}. Give more of the id.")
    if not (described := describe(store, RunScope(), found)):
        raise NotFound(f"No problem has the id {id[:40]!r}. `backtrail problems` lists them.")
    return described[0]


@operation(changes=True)
def mark_problem(workspace: Workspace, id: str, state: Literal["resolved", "ignored", "open"]) -> Problem:
    """Resolve, ignore or reopen a problem. A resolved one regresses once a later run has it."""
    found = problem(workspace, id)
    # An agent's clock may be ahead, and a run that is known already must not count as a later one.
    mark = None if state == "open" else _Mark(state, max(now(), found.last_at))
    workspace.store.kv_put(_NAMESPACE, found.id, msgpack.encode(mark) if mark else None)
    return structs.replace(found, state=state, marked_at=mark and mark.at)


def examine_new_runs(workspace: Workspace) -> bool:
    """Look for suspects in new runs, as a server does by itself. Return False if time ran out first."""
    if not workspace.settings.url:
        deadline = time.monotonic() + _EXAMINING_SECONDS
        with suppress(StoreUnavailable):  # a store that cannot be written must still be readable
            for runs in NewRuns(workspace.store, unreported.JOB).batches(unreported.RUNS_AT_ONCE):
                if time.monotonic() > deadline:
                    return False
                unreported.note_suspects(workspace.store, runs)
    return True


def problem_scope(agent: str | None = None, env: str | None = None, since: str | None = None) -> RunScope:
    return RunScope(agent=agent or None, env=env, since=parse_time(since) if since else None)


def list_problems(store: Store, scope: RunScope, state: str | None, sort: str, page: slice) -> ProblemList:
    states: tuple[State, ...] = get_args(State)
    if state not in (None, "unresolved", *states):
        raise BacktrailError(f"{state!r} is not a state. Use one of: unresolved, {', '.join(states)}.")
    if sort not in get_args(Order):
        raise BacktrailError(
            f"Problems cannot be sorted by {sort!r}. Use one of: {', '.join(get_args(Order))}."
        )
    wanted = {None: states, "unresolved": states[:2]}.get(state, (state,))
    found = with_states(store, scope)

    def place(each: tuple[ProblemTotals, State, object]) -> tuple[int, float, float]:
        totals, last = each[0], each[0].last_at.timestamp()
        figures = {
            "runs": totals.runs,
            "users": totals.users,
            "last": last,
            "first": totals.first_at.timestamp(),
        }
        return states.index(each[1]), -figures[sort], -last

    chosen = [totals for totals, own, _ in sorted(found, key=place) if own in wanted]
    return ProblemList(describe(store, scope, chosen[page]), dict(Counter(own for _, own, _ in found)))


def with_states(store: Store, scope: RunScope) -> list[tuple[ProblemTotals, State, datetime | None]]:
    """Return every problem's totals and state, and when it was resolved or ignored."""
    marks = _marks(store)
    return [(totals, *_state(totals, marks.get(totals.id))) for totals in store.problems.totals(scope)]


def describe(store: Store, scope: RunScope, chosen: Sequence[ProblemTotals]) -> list[Problem]:
    if not (ids := [totals.id for totals in chosen]):
        return []
    days = [floor(now(), "day") - timedelta(days=back) for back in reversed(range(TREND_DAYS))]
    by_day = store.problems.by_day(structs.replace(scope, since=days[0]))
    newest = store.problems.examples(scope, ids, EXAMPLES)
    oldest = store.problems.examples(structs.replace(scope, since=None), ids, 1, oldest=True)
    marks, described = _marks(store), []
    for totals in chosen:
        runs = [*newest[totals.id], *oldest[totals.id]]
        if not (symptoms := [found for run in runs if (found := symptom_of(run, totals.id))]):
            continue  # its last run has just gone
        first, (state, marked_at) = runs[-1], _state(totals, marks.get(totals.id))
        described.append(
            Problem(
                id=totals.id,
                runs=totals.runs,
                users=totals.users,
                first_at=first.at,
                last_at=totals.last_at,
                title=problem_title(next((each for each in symptoms if each.place), symptoms[0])),
                state=state,
                kind=symptoms[0].kind,
                agent=first.summary.agent,
                trend=[by_day.get(totals.id, {}).get(day, 0) for day in days],
                version=first.summary.version,
                models=first.summary.models,
                prompts=first.summary.prompts,
                examples=[run.summary.id for run in newest[totals.id]],
                marked_at=marked_at,
            )
        )
    return described


def symptom_of(run: StoredRun, problem_id: str) -> Symptom | None:
    return next((each for each in run.summary.symptoms if each.id == problem_id), None)


def _marks(store: Store) -> dict[str, _Mark]:
    return {key: msgpack.decode(value, type=_Mark) for key, value in store.kv_items(_NAMESPACE).items()}


def _state(totals: ProblemTotals, mark: _Mark | None) -> tuple[State, datetime | None]:
    if mark is None:
        return "open", None
    return "regressed" if mark.state == "resolved" and totals.last_at > mark.at else mark.state, mark.at
