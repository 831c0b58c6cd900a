"""Builds the web application, with every route behind the security middleware."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.errors import BacktrailError
from backtrail.extras import needing_extra
from backtrail.server import api, batches, otlp, pages, signin
from backtrail.server.auth import workspace_of
from backtrail.server.backpressure import UploadLimiter
from backtrail.server.body_limit import BodyLimitMiddleware
from backtrail.server.drain_body import DrainBodyMiddleware
from backtrail.server.errors import ApiResponse, respond_to
from backtrail.server.masking_pool import MaskingPool
from backtrail.server.metrics import metrics
from backtrail.server.read_budget import ReadBudgetMiddleware
from backtrail.server.security import SecurityMiddleware
from backtrail.server.site import Site
from backtrail.workspace import Workspace

MAX_FORM = 2**20  # any body but traces


def health(request: Request) -> Response:
    workspace_of(request).store.check()
    return ApiResponse({"status": "ok"})


def _provider_routes(workspace: Workspace) -> list[BaseRoute]:
    if not workspace.settings.auth:
        return []
    with needing_extra("oidc"):
        from backtrail.server.oidc import Provider
    return Provider(workspace.settings.auth).routes


def create_app(
    workspace: Workspace,
    site: Site,
    limiter: UploadLimiter,
    pool: MaskingPool,
    extra_routes: Sequence[BaseRoute],
) -> Starlette:
    routes: list[BaseRoute] = [
        *otlp.ROUTES,
        *batches.ROUTES,
        *api.ROUTES,
        Route("/healthz", health),
        Route("/metrics", metrics),
        *signin.ROUTES,
        *_provider_routes(workspace),
        *extra_routes,
        *pages.ROUTES,
    ]
    app = Starlette(
        routes=routes,
        middleware=[
            Middleware(DrainBodyMiddleware),
            Middleware(SecurityMiddleware, site, routes),
            Middleware(BodyLimitMiddleware, MAX_FORM),
            Middleware(ReadBudgetMiddleware),
        ],
        exception_handlers={BacktrailError: respond_to, HTTPException: respond_to},
    )
    app.state.workspace, app.state.site, app.state.admission = workspace, site, limiter
    app.state.pool = pool
    app.state.error_page = pages.error_page
    return app
