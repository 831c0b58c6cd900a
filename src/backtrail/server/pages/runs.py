"""The list of runs."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.runs import STOPS, runs
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages import searching
from backtrail.server.pages.forms import Form, with_form
from backtrail.server.pages.rendering import parameters, render, see

PAGE = 50
_FILTERS = ("agent", "stop", "failed", "since", "until", "env", "version", "session", "counted")


@needs("reader")
def list_runs(request: Request) -> Response:
    workspace, query = workspace_of(request), request.query_params
    if "search" in query:
        return see(searching.address_of(workspace, "/", query, *_FILTERS))
    filters, place = parameters(query, *_FILTERS), parameters(query, "before", "after")
    words = searching.searched(workspace, query)
    conditions = filters | place
    failed = conditions.pop("failed") not in ("0", "false") if "failed" in conditions else None
    found = runs(workspace, **conditions, failed=failed, search=words, limit=PAGE + 1)
    # One run beyond the page tells whether more follow, in the direction that we are going.
    backwards, more = "after" in place, len(found) > PAGE
    return render(
        request,
        "runs.html",
        runs=found[-PAGE:] if backwards else found[:PAGE],
        has_newer=more if backwards else bool(place),
        has_older=backwards or more,
        filters=filters | parameters(query, "find"),
        search=searching.echoed(workspace, words),
        failed=failed,
        stops=STOPS,
        address=workspace.public_url,
    )


@needs("reader")
@with_form
def search(request: Request, form: Form) -> Response:
    return see(searching.address_of(workspace_of(request), "/", form, *_FILTERS))


ROUTES: list[BaseRoute] = [
    Route("/", list_runs),
    Route("/runs", list_runs),
    Route("/search", search, methods=["POST"]),
]
