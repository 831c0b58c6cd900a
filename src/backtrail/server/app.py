"""The web application: every route behind one perimeter."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from backtrail.errors import BacktrailError, StoreUnavailable
from backtrail.server import pages, signin
from backtrail.server.access import workspace_of
from backtrail.server.admission import Admission
from backtrail.server.failures import Document, log, respond_to
from backtrail.server.perimeter import Perimeter
from backtrail.server.site import Site
from backtrail.workspace import Workspace

MAX_FORM = 2**20  # any body but traces


def health(request: Request) -> Response:
    try:
        workspace_of(request).store.check()
    except StoreUnavailable as error:
        log.warning("%s", error)  # the cause names paths and hosts, and this route needs no token
        raise StoreUnavailable("The store cannot be read and written now. The log says why.") from error
    return Document({"status": "ok"})


def create_app(workspace: Workspace, site: Site, admission: Admission) -> Starlette:
    routes: list[BaseRoute] = [
        Route("/healthz", health),
        *signin.ROUTES,
        *pages.ROUTES,
    ]
    app = Starlette(
        routes=routes,
        middleware=[Middleware(Perimeter, site, routes)],
        exception_handlers={BacktrailError: respond_to, HTTPException: respond_to},
        max_body_size=MAX_FORM,
    )
    app.state.workspace, app.state.site, app.state.admission = workspace, site, admission
    return app
