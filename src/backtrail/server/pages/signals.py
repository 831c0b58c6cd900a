"""Findings, and a chart of each signal."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.api.analysis import signals
from backtrail.server.auth import needs, workspace_of
from backtrail.server.pages import charts
from backtrail.server.pages.rendering import parameters, render
from backtrail.trace.counters import Signal


@needs("reader")
def show_signals(request: Request) -> Response:
    filters = parameters(request.query_params, "agent", "env", "version", "since", "until")
    found = signals(workspace_of(request), grain=None, **filters)
    return render(
        request,
        "signals.html",
        signals=found,
        filters=filters,
        over_time=charts.time_charts(found, filters) if found.periods else [],
        histograms=charts.histograms(found, filters),
        releases=charts.releases_by_period(found),
        Signal=Signal,
    )


ROUTES: list[BaseRoute] = [Route("/signals", show_signals)]
