"""The inbox of reports."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.feedback import inbox
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages.rendering import number_in, render
from backtrail.trace.counters import Signal

PAGE = 50


@needs("reader")
def show_inbox(request: Request) -> Response:
    workspace, skip = workspace_of(request), number_in(request.query_params, "skip") or 0
    found = inbox(workspace, PAGE, skip)
    return render(
        request, "inbox.html", inbox=found, skip=skip, page=PAGE, address=workspace.public_url, Signal=Signal
    )


ROUTES: list[BaseRoute] = [Route("/feedback", show_inbox)]
