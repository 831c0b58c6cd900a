"""Renders the pages on the server. Each works without script; `static/pages.js` makes them quicker."""

import shlex

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from backtrail.server.auth import workspace_of
from backtrail.server.errors import ApiResponse
from backtrail.server.pages import (
    assets,
    audit,
    compare,
    evals,
    inbox,
    problems,
    reporting,
    run,
    runs,
    session,
    signals,
    whole_value,
)
from backtrail.server.pages.rendering import render

ROUTES: list[BaseRoute] = [
    route
    for page in (
        runs,
        run,
        whole_value,
        session,
        compare,
        problems,
        signals,
        inbox,
        evals,
        audit,
        reporting,
        assets,
    )
    for route in page.ROUTES
]

_TITLES = {
    400: "That cannot be done",
    401: "Sign in",
    403: "Not allowed",
    404: "Not found",
    410: "No longer kept",
    413: "Too large",
    429: "Too many reports",
    503: "The store is busy",
}


def error_page(request: Request, status: int, message: str) -> Response:
    if reporting.is_posted_by_a_program(request):
        return ApiResponse({"message": message}, status)
    if reporting.is_a_report(request):
        return reporting.report_page(request, status, problem=message)
    asked = request.scope["path"]
    if query := request.scope["query_string"].decode("latin-1"):
        asked += f"?{query}"
    tried = asked.startswith("/signin")
    return render(
        request,
        "signin.html" if status == 401 or tried else "error.html",
        status=status,
        title=_TITLES.get(status, "Something went wrong"),
        message=message,
        next=request.scope.get("next", asked if request.method == "GET" and not tried else "/"),
        shell=shlex.quote,
        has_provider=bool(workspace_of(request).settings.auth),
        tried=tried,
    )
