"""Serves the Inbox page, which lists feedback."""

from datetime import date, timedelta

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.inbox import inbox
from backtrail.api.syntax import term
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages.rendering import number_in, render, url
from backtrail.server.parameters import takes

PAGE = 50


def _runs_with(cause: str, month: str) -> str:
    """Return the address that lists a month's runs with this cause."""
    first = date.fromisoformat(f"{month}-01")
    following = (first + timedelta(days=31)).replace(day=1)
    return url("/", where=term("cause", cause), since=first, until=following)


@needs("reader")
@takes("skip")
def show_inbox(request: Request) -> Response:
    workspace, skip = workspace_of(request), number_in(request.query_params, "skip") or 0
    found = inbox(workspace, PAGE, skip)
    return render(
        request,
        "inbox.html",
        inbox=found,
        skip=skip,
        page=PAGE,
        address=workspace.public_url,
        runs_with=_runs_with,
    )


ROUTES: list[BaseRoute] = [Route("/feedback", show_inbox)]
