"""Serves the list of problems, and each problem's page."""

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.problems import list_problems, mark_problem, problem, problem_scope, symptom_of
from backtrail.api.runs import show
from backtrail.errors import BacktrailError
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.rendering import number_in, parameters, render, see, url
from backtrail.server.pages.signals import filter_choices
from backtrail.server.parameters import takes
from backtrail.store.query import RunScope

PAGE = 50
_RUNS_LISTED = 15
_FILTERS = ("agent", "env", "since", "state", "sort")


@needs("reader")
@takes(*_FILTERS, "skip")
def show_problems(request: Request) -> Response:
    store, query = workspace_of(request).store, request.query_params
    filters, skip = parameters(query, *_FILTERS), number_in(query, "skip") or 0
    scope, state = (
        problem_scope(**parameters(query, "agent", "env", "since")),
        filters.get("state", "unresolved"),
    )
    found = list_problems(store, scope, state, filters.get("sort", "runs"), slice(skip, skip + PAGE))
    unresolved = found.states.get("open", 0) + found.states.get("regressed", 0)
    return render(
        request,
        "problems.html",
        problems=found.problems,
        counts=dict(found.states.items(), unresolved=unresolved),
        state=state,
        filters=filters,
        choices=filter_choices(store, filters),
        skip=skip,
        page=PAGE,
    )


@needs("reader")
@takes()
def show_problem(request: Request) -> Response:
    workspace = workspace_of(request)
    found = problem(workspace, request.path_params["id"])
    runs = workspace.store.problems.examples(RunScope(), [found.id], _RUNS_LISTED)[found.id]
    example = next((run for run in runs if run.detail == "kept"), None)
    view = show(workspace, example.summary.id) if example else None
    symptom = symptom_of(example, found.id) if example else None
    span = next((span for span in view.spans if span.id == symptom.span), None) if view and symptom else None
    return render(request, "problem.html", problem=found, runs=runs, view=view, symptom=symptom, span=span)


@needs("reader")
@with_form
def mark(request: Request, form: Form) -> Response:
    match state := form.get("state"):
        case "resolved" | "ignored" | "open":
            marked = mark_problem(workspace_of(request), request.path_params["id"], state)
        case _:
            raise BacktrailError("The state must be resolved, ignored or open.")
    if "list" in form:
        return see(url("/problems", parameters(QueryParams(form["list"]), *_FILTERS)))
    return see(f"/problems/{marked.id}")


ROUTES: list[BaseRoute] = [
    Route("/problems", show_problems),
    Route("/problems/{id}", show_problem),
    Route("/problems/{id}/state", mark, methods=["POST"]),
]
