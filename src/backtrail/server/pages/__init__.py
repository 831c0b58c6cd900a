"""The pages, rendered on the server. Each works without script; `static/pages.js` makes them quicker."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute

from backtrail.server.errors import Document
from backtrail.server.pages import assets, audit, compare, evals, inbox, reporting, run, runs, signals
from backtrail.server.pages.rendering import render

ROUTES: list[BaseRoute] = [
    route
    for page in (runs, run, compare, signals, inbox, evals, audit, reporting, assets)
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
        return Document({"message": message}, status)
    asked = request.scope["path"]
    if query := request.scope["query_string"].decode("latin-1"):
        asked += f"?{query}"
    return render(
        request,
        "signin.html" if status == 401 else "error.html",
        status=status,
        title=_TITLES.get(status, "Something went wrong"),
        message=message,
        next=asked if request.method == "GET" and not asked.startswith("/signin") else "/",
        tried=asked.startswith("/signin"),
    )
